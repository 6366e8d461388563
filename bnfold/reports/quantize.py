"""What `quantize` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.reports.bench import Timing
from bnfold.reports.fold import FoldReport
from bnfold.reports.report import Report
from bnfold.reports.verify import Fidelity, Shapes

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class FloatLayer:
    name: str
    op_type: str
    reason: str


@dataclass(frozen=True)
class QuantizeReport(Report):
    """`outputs` is measured on the held-out samples, and `timing` on the first of them, with one thread."""

    outputs: tuple[Fidelity, ...]
    min_snr_db: float
    calibration_samples: int
    held_out_samples: int
    input_shapes: Shapes
    int8_layers: int
    float_layers: tuple[FloatLayer, ...]
    bytes_before: int
    bytes_after: int
    fold: FoldReport
    timing: Timing | None = None
    notes: tuple[str, ...] = ()
    output: Path | None = None
    model: onnx.ModelProto | None = field(default=None, repr=False)
