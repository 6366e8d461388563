"""How far apart two results are, and whether that says anything."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bnfold.algebra.affine import Array

_MASK_RATIO = 100  # negative numbers this many times the greatest number may be a mask
_SATURATED = 1e-6


class Difference(NamedTuple):
    error: float  # relative to the tensor's size; infinite where no tolerance could cover it
    has_numbers: bool  # it is not empty or all NaN
    varies: bool  # nor constant, nor a saturated head's zeros and ones
    follows_inputs: bool  # nor the same in all samples


def difference(wanted: Sequence[Any], got: Sequence[Any]) -> Difference:
    """Compare one tensor over all samples."""
    left, right = [a for value in wanted for a in _arrays(value)], [a for value in got for a in _arrays(value)]
    if [(a.shape, a.dtype) for a in left] != [(a.shape, a.dtype) for a in right]:
        return Difference(np.inf, True, True, True)
    floats = [(a, b) for a, b in zip(left, right, strict=True) if a.size and a.dtype.kind == "f"]
    exact = [(a, b) for a, b in zip(left, right, strict=True) if a.size and a.dtype.kind != "f"]
    with np.errstate(all="ignore"):
        lows, highs, gaps = np.array([_extremes(a, b) for a, b in floats]).reshape(-1, 3).T
        low, high, gap = lows.min(initial=np.inf), highs.max(initial=-np.inf), gaps.max(initial=0)
        error = gap / max(abs(low), abs(high)) if 0 < gap < np.inf else gap
    if 0 < error < np.inf and -low / _MASK_RATIO > abs(high):
        error = max(error, *(_error_beside_mask(a, b, abs(high)) for a, b in floats))
    if not all(np.array_equal(a, b) for a, b in exact):
        error = np.inf
    is_saturated = low >= 0 and abs(high - 1) < _SATURATED and all((a * (1 - a) < _SATURATED).all() for a, _ in floats)
    is_one_number = sum(a.size for a in left) == 1 and low == high != 0
    varies = (
        (low < high and not is_saturated) or is_one_number or any((a != exact[0][0].flat[0]).any() for a, _ in exact)
    )
    return Difference(float(error), bool(exact or low <= high), bool(varies), len(wanted) == 1 or _differ(wanted))


def _extremes(wanted: Array, got: Array) -> tuple[float, float, float]:
    """The least and greatest finite number wanted, and the largest gap."""
    if wanted.dtype == np.float16:
        wanted, got = wanted.astype(np.float32), got.astype(np.float32)
    gaps = np.asarray(wanted - got)
    if np.isfinite(gap := max(gaps.max(), -gaps.min())):
        return wanted.min(), wanted.max(), gap
    finite = np.isfinite(wanted)
    agree = np.isfinite(got[finite]).all() and np.array_equal(wanted[~finite], got[~finite], equal_nan=True)
    gap = np.abs(gaps[finite]).max(initial=0) if agree else np.inf
    return wanted[finite].min(initial=np.inf), wanted[finite].max(initial=-np.inf), gap


def _error_beside_mask(wanted: Array, got: Array, greatest: float) -> float:
    """A mask of very negative numbers must not set the size that the rest is judged by."""
    differing = np.isfinite(wanted) & (wanted != got)
    wanted, got = wanted[differing].astype(np.float64), got[differing].astype(np.float64)
    if not (sizes := np.maximum(np.abs(wanted), np.abs(got))).size:
        return 0.0
    # For normally distributed numbers, ten times the lower quartile is about their largest magnitude.
    return float((np.abs(wanted - got) / np.maximum(sizes, max(greatest, 10 * np.quantile(sizes, 0.25)))).max())


def _differ(samples: Sequence[Any]) -> bool:
    """Whether a later sample starts otherwise than the first."""
    first, *rest = (list(_arrays(sample)) for sample in samples)
    pairs = ((a.ravel(), b.ravel()) for other in rest for a, b in zip(first, other, strict=False))
    return any(not np.array_equal(a[: b.size], b[: a.size]) for a, b in pairs)


def _arrays(value: Any) -> Iterator[Array]:
    """The arrays in a tensor, a sequence, a map or an optional."""
    if isinstance(value, dict):
        yield np.array(list(value), object)
        yield np.array(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    elif value is not None:
        yield np.asarray(value)
