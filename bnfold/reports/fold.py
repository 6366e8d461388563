"""What `fold` and `inspect` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bnfold.reports.bench import BenchReport
from bnfold.reports.verify import VerifyReport

if TYPE_CHECKING:
    import onnx

Action = Literal["folded", "merged", "kept"]


@dataclass(frozen=True)
class Census:
    batchnorms: int
    nodes: int
    bytes: int


@dataclass(frozen=True)
class Outcome:
    """What became of one BatchNorm: where it went, or why it stays."""

    name: str
    action: Action
    detail: str


@dataclass(frozen=True)
class FoldReport:
    before: Census
    after: Census
    batchnorms: tuple[Outcome, ...]
    constants_folded: int
    layers_merged: int
    nodes_tidied: int
    notes: tuple[str, ...]
    verification: VerifyReport | None = None
    bench: BenchReport | None = None
    output: Path | None = None
    model: onnx.ModelProto | None = field(default=None, repr=False)

    @property
    def kept(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.batchnorms if outcome.action == "kept")
