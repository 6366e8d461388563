"""How far apart two results are, and whether that says anything."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bnfold.algebra.affine import Array


class Difference(NamedTuple):
    error: float  # relative to the tensor's size; infinite where no tolerance could cover it
    has_numbers: bool  # it is not empty or all NaN
    varies: bool


def difference(wanted: Sequence[Any], got: Sequence[Any], robust: bool = False) -> Difference:
    """Compare one tensor over all samples.

    Its size is its largest magnitude. `robust` does not let a mask of very negative numbers set that size.
    """
    left, right = [a for value in wanted for a in _arrays(value)], [a for value in got for a in _arrays(value)]
    if [(a.shape, a.dtype) for a in left] != [(a.shape, a.dtype) for a in right]:
        return Difference(np.inf, True, True)
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a.size]
    exact = [(a, b) for a, b in pairs if a.dtype.kind != "f"]
    if not all(np.array_equal(a, b) for a, b in exact):
        return Difference(np.inf, True, True)
    with np.errstate(all="ignore"):
        extremes = np.array([_extremes(a, b) for a, b in pairs if a.dtype.kind == "f"]).reshape(-1, 3)
    low, high, gap = (
        extremes[:, 0].min(initial=np.inf),
        extremes[:, 1].max(initial=-np.inf),
        extremes[:, 2].max(initial=0),
    )
    error = gap / max(-low, high, np.finfo(np.float64).tiny) if 0 < gap < np.inf else gap
    if robust and 0 < error < np.inf:
        error = max(error, *(_robust_error(a, b) for a, b in pairs if a.dtype.kind == "f"))
    is_one_number = sum(a.size for a in left) == 1 and low == high != 0
    varies = low < high or is_one_number or any((a != exact[0][0].flat[0]).any() for a, _ in exact)
    return Difference(float(min(error, np.inf)), bool(exact) or low <= high, bool(varies))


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


def _robust_error(wanted: Array, got: Array) -> float:
    greatest = abs(float(wanted.max(where=np.isfinite(wanted), initial=-np.inf)))
    differing = np.isfinite(wanted) & (wanted != got)
    wanted, got = wanted[differing].astype(np.float64), got[differing].astype(np.float64)
    sizes = np.maximum(np.abs(wanted), np.abs(got))
    # For normally distributed numbers, ten times the lower quartile is about their largest magnitude.
    return (
        float((np.abs(wanted - got) / np.maximum(sizes, max(greatest, 10 * np.quantile(sizes, 0.25)))).max())
        if sizes.size
        else 0.0
    )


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
