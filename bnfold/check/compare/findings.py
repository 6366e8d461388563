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
_ADVICE = "; give real data with --inputs"


@dataclass(frozen=True)
class Finding:
    comparison: Comparison
    channel: str | None  # where it differs, unless it does as a whole
    is_excused: bool  # it misses the tolerance, by no more than rounding explains
    is_nan: bool  # in all its numbers
    is_blank: bool  # it is NaN, empty or drowned in rounding on every sample
    varies: bool  # it is not constant either, nor a saturated head's zeros and ones
    follows_inputs: bool  # nor the same on every sample

    @classmethod
    def of(
        cls, comparison: Comparison, values: Sequence[Any], channel: str | None = None, is_excused: bool = False
    ) -> Self:
        """`values` are the original's, on the samples that count."""
        arrays = [array.ravel() for array in map(as_array, values) if array.size]
        is_nan = bool(arrays) and all(array.dtype.kind == "f" and not np.isfinite(array).any() for array in arrays)
        is_blank = is_nan or not arrays
        varies = comparison.role != "boundary" and not is_blank and _varies(arrays)
        follows_inputs = varies and (len(values) == 1 or len(arrays) < len(values) or _differ(arrays))
        return cls(comparison, channel, is_excused, is_nan, is_blank, varies, follows_inputs)


def _varies(arrays: list[Array]) -> bool:
    numbers = np.concatenate(arrays)
    if numbers.dtype.kind == "f":
        numbers = numbers[np.isfinite(numbers)]
        if np.minimum(np.abs(numbers), np.abs(1 - numbers)).max() < _SATURATED < numbers.max():
            return False
    return bool((numbers != numbers[0]).any() or (numbers.size == 1 and numbers[0]))


def _differ(arrays: list[Array]) -> bool:
    """Whether a later sample starts otherwise than the first."""
    first, *rest = arrays
    return any(not np.array_equal(first[: other.size], other[: first.size]) for other in rest)


def doubt(findings: Sequence[Finding], must_follow_inputs: bool = True) -> str | None:
    """Why agreement in these outputs and heads proves nothing, if so."""
    telling = {f.comparison.role for f in findings if (f.follows_inputs if must_follow_inputs else f.varies)}
    for finding in (finding for finding in findings if finding.comparison.role == "output"):
        name = finding.comparison.tensor
        if finding.is_nan:
            return f"the output '{name}' was all NaN or infinite{_ADVICE}"
        if finding.is_blank and "head" not in telling:
            cause = "is decided by rounding, as where scores tie" if finding.is_excused else "was empty"
            return f"the output '{name}' {cause}{_ADVICE}"
    return None if telling else f"the tensors compared were constant or saturated{_ADVICE}"


def verdict(
    findings: Sequence[Finding], samples: Sequence[Feeds], doubt: str | None = None, notes: Sequence[str] = ()
) -> VerifyReport:
    comparisons = [finding.comparison for finding in findings]
    excused = [
        f"the model amplifies rounding: '{finding.comparison.tensor}' differs {_amount(finding)}, and rounding noise"
        " alone moves it as much"
        for finding in findings
        if finding.is_excused
    ]
    report = VerifyReport(
        "equivalent",
        "; ".join([*excused[-1:], *notes]) or None,
        max(comparisons, key=lambda c: (not c.passed, c.error < np.inf or not c.passed, c.error), default=None),
        tensors_compared=len({comparison.tensor for comparison in comparisons}),
        input_shapes=tuple({name: array.shape for name, array in sample.items()} for sample in samples),
    )
    if first := next((finding for finding in findings if not finding.comparison.passed), None):
        reason = f"the first tensor that differs is '{first.comparison.tensor}', {_amount(first)}"
        return replace(report, verdict="different", reason=reason, first_mismatch=first.comparison)
    return replace(report, verdict="could not verify", reason=doubt) if doubt else report


def _amount(finding: Finding) -> str:
    if (error := finding.comparison.error) == np.inf:
        return "in places" if finding.is_excused else "in its shape, type, NaNs or exact values"
    return f"by {error:.1e}" + (f" of the values at {finding.channel}" if finding.channel else "")
