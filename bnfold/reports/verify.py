"""What `verify` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from bnfold.errors import CheckFailed, CouldNotVerify
from bnfold.reports.report import Report

# A "head" is the input of a final activation, such as logits. A "boundary" is the cut tensor of a rewrite.
Role = Literal["output", "head", "boundary"]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Comparison:
    """One tensor in two models. The error is relative to the tensor's largest value, or to that of its channel."""

    tensor: str
    role: Role
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Fidelity:
    """An output of a lossy model, or a part of one. `top1_agreement` is a share, and only a classifier has one."""

    tensor: str
    snr_db: float
    top1_agreement: float | None = None


@dataclass(frozen=True)
class VerifyReport(Report):
    verdict: Literal["equivalent", "different", "could not verify"]
    reason: str | None = None
    worst: Comparison | None = None
    first_mismatch: Comparison | None = None
    passing_tolerance: float | None = None
    tensors_compared: int = 0
    input_shapes: tuple[Shapes, ...] = ()
    outputs: tuple[Fidelity, ...] = ()  # with `min_snr`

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
