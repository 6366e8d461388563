"""What `export` and `recalibrate` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.reports.report import Report

if TYPE_CHECKING:
    import onnx
    from torch import nn

    from bnfold.reports.fold import FoldReport
    from bnfold.reports.verify import VerifyReport

Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class Movement:
    """How far one BatchNorm's statistics moved, in the channel that moved most. None if it had none before.

    `mean_shift` is in standard deviations, and `std_ratio` is the new standard deviation over the old.
    """

    name: str
    mean_shift: float | None
    std_ratio: float | None


@dataclass(frozen=True)
class RecalibrationReport(Report):
    layers: tuple[Movement, ...]
    unused: tuple[str, ...]
    samples: int
    passes: int
    processes: int
    rank: int
    output: Path | None = None
    model: nn.Module | None = field(default=None, repr=False)


@dataclass(frozen=True)
class ExportReport(Report):
    """`batchnorms` counts them before any fold. Under torchrun only rank 0 exports, and fills in the rest."""

    format: str
    architecture: str
    key: str | None
    recalibration: RecalibrationReport | None
    notes: tuple[str, ...]
    inputs: dict[str, Shape] = field(default_factory=dict)
    outputs: dict[str, Shape] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    opset: int | None = None
    batchnorms: int | None = None
    bytes: int | None = None
    verification: VerifyReport | None = None
    fold: FoldReport | None = None
    output: Path | None = None
    model: onnx.ModelProto | None = field(default=None, repr=False)
