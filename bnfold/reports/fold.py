"""What `fold` and `inspect` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bnfold.reports.bench import BenchReport
from bnfold.reports.report import Report
from bnfold.reports.verify import Shapes, VerifyReport

if TYPE_CHECKING:
    import onnx

Action = Literal["folded", "merged", "converted", "kept"]


@dataclass(frozen=True)
class Census:
    """`multiplications` are those of the layers for one sample, or None if the size of one cannot be worked out."""

    batchnorms: int
    nodes: int
    bytes: int
    multiplications: int | None = None
    parameters: int = 0


@dataclass(frozen=True)
class Outcome:
    """What became of one node: where it went, or why it stays. Many that stay share a `cause` and its `advice`."""

    name: str
    action: Action
    detail: str
    cause: str | None = None
    advice: str | None = None
    spelled_out: bool = False  # a BatchNorm that is decomposed into a Mul and an Add


@dataclass(frozen=True)
class FoldReport(Report):
    before: Census
    after: Census
    batchnorms: tuple[Outcome, ...]
    constants_folded: int = 0
    layers_merged: int = 0
    nodes_tidied: int = 0
    channels_removed: int = 0
    layers_joined: int = 0
    layers_reordered: int = 0
    unmerged: tuple[Outcome, ...] = ()  # sums whose parallel branches stay apart
    counted_at: Shapes = field(default_factory=dict)  # the shapes assumed for dynamic inputs
    notes: tuple[str, ...] = ()
    verification: VerifyReport | None = None
    bench: BenchReport | None = None
    output: Path | None = None
    model: onnx.ModelProto | None = field(default=None, repr=False)

    @property
    def kept(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.batchnorms if outcome.action == "kept")

    @property
    def missed_by_require_all(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.kept if not outcome.spelled_out)


@dataclass(frozen=True)
class BatchEntry:
    """What a call on this model alone would have given."""

    source: Path
    exit_status: int
    error: str | None
    report: FoldReport | None


@dataclass(frozen=True)
class BatchReport(Report):
    """`skipped` holds the outputs of earlier runs that were found among the models."""

    models: tuple[BatchEntry, ...]
    skipped: tuple[Path, ...]

    @property
    def failed(self) -> tuple[BatchEntry, ...]:
        return tuple(entry for entry in self.models if entry.exit_status)
