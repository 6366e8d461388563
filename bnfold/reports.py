"""What the commands return. `--json` prints these fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bnfold.errors import CheckFailed, CouldNotVerify

if TYPE_CHECKING:
    import onnx

Shapes = dict[str, tuple[int, ...]]
Action = Literal["folded", "merged", "kept"]


@dataclass(frozen=True)
class Comparison:
    """One tensor in two models. The error is relative to the tensor's largest value."""

    tensor: str
    role: Literal["output", "head", "boundary"]
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class VerifyReport:
    verdict: Literal["equivalent", "different", "could not verify"]
    reason: str | None = None
    worst: Comparison | None = None
    first_mismatch: Comparison | None = None
    passing_tolerance: float | None = None
    tensors_compared: int = 0
    input_shapes: tuple[Shapes, ...] = ()

    @property
    def equivalent(self) -> bool:
        return self.verdict == "equivalent"

    def __bool__(self) -> bool:
        return self.equivalent

    def require(self, report: object = None) -> None:
        """Raise unless the models are equivalent. The error carries `report`, or else this one."""
        if not self.equivalent:
            raise self.failure(self if report is None else report)

    def failure(self, report: object) -> CheckFailed | CouldNotVerify:
        return (CheckFailed if self.verdict == "different" else CouldNotVerify)(
            f"{self.verdict}: {self.reason}", report
        )

    @classmethod
    def of(cls, failure: CheckFailed | CouldNotVerify) -> VerifyReport:
        return cls("different" if isinstance(failure, CheckFailed) else "could not verify", str(failure))


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p95_ms: float
    runs_ms: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class Timing:
    """Two models timed side by side. `interval` is the 95% confidence interval of `speedup`."""

    before: Latency
    after: Latency
    speedup: float
    interval: tuple[float, float]
    verdict: Literal["faster", "slower", "no measurable difference"]


@dataclass(frozen=True)
class BenchReport:
    optimiser_on: Timing
    optimiser_off: Timing
    provider: str
    threads: int
    input_shapes: Shapes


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
