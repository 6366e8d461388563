"""What comparing each tensor showed, and the verdict that it all adds up to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.compare.difference import as_array
from bnfold.check.runtime import Feeds
from bnfold.reports import Comparison, VerifyReport

_SATURATED = 1e-6
_FEW = 64
_ADVICE = "; give real data with --inputs"
ROUGH = 5e-2  # an error past which agreement means little, even if rounding explains it


@dataclass(frozen=True)
class Finding:
    comparison: Comparison
    channel: str | None  # the channel that differs, if the tensor as a whole is within its tolerance
    is_excused: bool  # it misses the tolerance, by no more than rounding explains
    is_nan: bool  # all its numbers are NaN or infinite
    is_blank: bool  # it is NaN, empty or drowned in rounding on every sample
    is_padding: bool  # it holds one number, zero or negative, as a list of no detections is filled with
    varies: bool  # it is neither constant, nor just the zeros and ones of a saturated activation
    follows_inputs: bool  # it varies, and differs between samples
    needs_evidence: bool = False  # it is an output whose numbers depend on those of the inputs
    condition: str | None = None  # how it was compared, if not from end to end

    @classmethod
    def of(
        cls, comparison: Comparison, values: Sequence[Any], channel: str | None = None, is_excused: bool = False
    ) -> Self:
        """`values` are the original's, on the samples that count."""
        arrays = [array.ravel() for array in map(as_array, values) if array.size]
        is_nan = bool(arrays) and not any(map(_has_number, arrays))
        is_blank = is_nan or not arrays
        is_judged = comparison.role != "boundary" and not is_blank
        varies = is_judged and _varies(arrays)
        is_padding = is_judged and not varies and _is_padding(arrays)
        follows_inputs = varies and (len(values) == 1 or len(arrays) < len(values) or _differ(arrays))
        return cls(comparison, channel, is_excused, is_nan, is_blank, is_padding, varies, follows_inputs)

    @property
    def is_rough(self) -> bool:
        """Whether rounding moves some of its numbers a long way, on every sample."""
        return self.is_excused and self.comparison.error > ROUGH

    @property
    def is_inconclusive(self) -> bool:
        return self.needs_evidence and self.comparison.passed and (self.is_blank or self.is_padding or self.is_rough)

    @property
    def lack(self) -> str:
        """Why it is inconclusive."""
        if self.is_nan:
            cause = "was all NaN or infinite"
        elif self.is_excused:
            cause = "is decided by rounding, as where scores tie"
        else:
            cause = "was empty" if self.is_blank else "was constant"
        return f"the output '{self.comparison.tensor}' {cause}"


def _has_number(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array[0]) or np.isfinite(array).any())


def _is_padding(arrays: list[Array]) -> bool:
    first = arrays[0][0]
    return arrays[0].dtype.kind in "biuf" and bool(first <= 0) and all((array == first).all() for array in arrays)


def _varies(arrays: list[Array]) -> bool:
    # A few numbers usually show it, which spares a large output several passes.
    few = arrays[0][:: arrays[0].size // _FEW + 1].tolist() if arrays[0].dtype.kind == "f" else []
    if len({number for number in few if _SATURATED < min(abs(number), abs(1 - number)) < np.inf}) > 1:
        return True
    numbers = np.concatenate(arrays)
    if numbers.dtype.kind == "f":
        numbers = numbers[np.isfinite(numbers)]
        if np.minimum(np.abs(numbers), np.abs(1 - numbers)).max() < _SATURATED < numbers.max():
            return False
    return bool((numbers != numbers[0]).any() or (numbers.size == 1 and numbers[0]))


def _differ(arrays: list[Array]) -> bool:
    """Whether any sample differs from the first, over the length that both have."""
    first, *rest = arrays
    return any(not np.array_equal(first[: other.size], other[: first.size]) for other in rest)


def doubt(findings: Sequence[Finding], is_strict: bool = True) -> str | None:
    """Why agreement in these tensors proves nothing, if so. Unless `is_strict`, they need not follow the inputs."""
    for finding in findings:
        if finding.needs_evidence and (finding.is_blank or (is_strict and finding.is_padding)):
            return finding.lack + _ADVICE
    if any(finding.follows_inputs if is_strict else finding.varies for finding in findings):
        return None
    return f"the tensors compared were constant or saturated{_ADVICE}"


def verdict(
    findings: Sequence[Finding], samples: Sequence[Feeds], doubt: str | None = None, notes: Sequence[str] = ()
) -> VerifyReport:
    comparisons = [finding.comparison for finding in findings]
    decisive = [finding.comparison for finding in findings if not finding.is_rough]
    excused = [
        f"the model amplifies rounding: '{finding.comparison.tensor}' differs {_amount(finding)}, and rounding noise"
        " alone moves it as much"
        for finding in findings
        if finding.is_excused and not finding.is_blank
    ]
    conditional = [
        f"'{finding.comparison.tensor}' was empty, constant or decided by rounding, so it was compared"
        f" {finding.condition}"
        for finding in findings
        if finding.condition
    ]
    report = VerifyReport(
        "equivalent",
        "; ".join([*excused[-1:], *conditional[:1], *notes]) or None,
        max(decisive, key=lambda each: (not each.passed, each.error), default=None),
        tensors_compared=len({comparison.tensor for comparison in comparisons}),
        input_shapes=tuple({name: array.shape for name, array in sample.items()} for sample in samples),
    )
    if first := next((finding for finding in findings if not finding.comparison.passed), None):
        reason = f"the first tensor that differs is '{first.comparison.tensor}', {_amount(first)}"
        reason += f", {first.condition}" if first.condition else ""
        return replace(report, verdict="different", reason=reason, first_mismatch=first.comparison)
    return replace(report, verdict="could not verify", reason=doubt) if doubt else report


def _amount(finding: Finding) -> str:
    if finding.is_rough:
        return "in places"
    if (error := finding.comparison.error) == np.inf:
        return "in its shape, type, NaNs or exact values"
    return f"by {error:.1e}" + (f" of the values at {finding.channel}" if finding.channel else "")
