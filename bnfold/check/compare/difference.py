"""How far apart two versions of a tensor are, with each channel judged by its own size."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from bnfold.algebra.affine import Array

_MASK = -9e3  # numbers below this may be an attention mask's stand-in for minus infinity,
_MASK_RATIO = 100  # and are taken for one if they are this many times as large as all other numbers


class Difference:
    """`errors` has a row for each sample. Its first column is the whole tensor, and the others are its channels.

    A channel is one index on any axis that has the same length in all samples.
    """

    def __init__(self, wanted: Sequence[Any], got: Sequence[Any], is_inner: bool) -> None:
        arrays = [as_array(value) for value in wanted]
        is_float = all(array.dtype.kind == "f" for array in arrays)
        is_even = is_float and all(array.size and array.ndim == arrays[0].ndim for array in arrays)
        needs_channels = is_even and not all(map(_is_equal, arrays, map(as_array, got)))
        lengths = zip(*(array.shape for array in arrays), strict=True) if needs_channels else ()
        self._axes = {axis: each[0] for axis, each in enumerate(lengths) if each[0] > 1 and len(set(each)) == 1}
        sizes = np.array([self._maxima(np.abs(array)) if is_float else np.ones(1) for array in arrays])
        self._is_plain = is_float and all(map(_is_plain, arrays, sizes[:, 0]))
        if is_float and not self._is_plain:
            sizes = np.array([self._maxima(_magnitudes(array)) for array in arrays])
        self.gaps = np.array([self.largest_gaps(a, b) for a, b in zip(wanted, got, strict=True)])
        # A dead channel holds only rounding errors, so a gap of two rounding steps of the tensor's largest value
        # is ignored. In an output that value counts as 1 at most, so that large boxes cannot hide small scores.
        whole, step = sizes[:, :1], np.finfo(np.float64 if arrays[0].dtype == np.float64 else np.float32).eps
        negligible = 2 * float(step) * (whole if is_inner else np.minimum(whole, 1))
        with np.errstate(all="ignore"):
            # A channel's size is its largest share of the tensor in any sample, as in one it may be tiny by chance.
            shares = np.fmax.reduce(sizes / whole, axis=0, initial=0)
            self.errors = np.where(self.gaps > 0, self.gaps / np.maximum(shares * whole, negligible), 0.0)
        self.errors[:, 1:][self.gaps[:, 1:] <= negligible] = 0

    def largest_gaps(self, wanted: Any, got: Any) -> Array:
        """For one sample, the largest difference in the whole tensor and in each channel."""
        if _layout(wanted) != _layout(got):
            return np.full(1 + sum(self._axes.values()), np.inf)
        wanted, got = as_array(wanted), as_array(got)
        if self._is_plain:
            maxima = self._maxima(_distances(wanted, got))
            if np.isfinite(maxima[0]):
                return maxima
        return self._maxima(_gaps(wanted, got))

    def channel(self, column: int) -> str:
        """A column of `errors` after the first, in words."""
        places = ((axis, index) for axis, length in self._axes.items() for index in range(length))
        return "index {1} of axis {0}".format(*next(islice(places, column - 1, None)))

    def _maxima(self, array: Array) -> Array:
        if not self._axes:
            return np.array([array.max(initial=0)], np.float64)
        # Two passes over long rows are many times as fast as one pass for each axis. The numbers are not negative,
        # so their bits sort as they do, and integers are compared faster.
        split = min(2, array.ndim - 1)
        rows = array.reshape(math.prod(array.shape[:split]), -1).view(f"i{array.itemsize}")
        front, back = rows.max(axis=1).reshape(array.shape[:split]), rows.max(axis=0).reshape(array.shape[split:])
        maxima = [
            _largest_along(front, axis) if axis < split else _largest_along(back, axis - split) for axis in self._axes
        ]
        return np.concatenate([[maxima[0].max()], *maxima]).view(array.dtype).astype(np.float64)


def _largest_along(array: Array, axis: int) -> Array:
    """For each index on an axis, the largest number."""
    if array.size == array.shape[axis]:
        return array.ravel()
    return np.asarray(np.maximum.reduce(array, (*range(axis), *range(axis + 1, array.ndim))))


def mean_error(wanted: Any, got: Any) -> float:
    """The average difference, relative to the average number. For exact types, the share of those that differ."""
    if _layout(wanted) != _layout(got):
        return 1.0
    wanted, got = as_array(wanted), as_array(got)
    if wanted.dtype.kind == "f" and wanted.size:
        magnitudes, gap = np.abs(wanted), float(_distances(wanted, got).mean(dtype=np.float64))
        if math.isfinite(gap) and _is_plain(wanted, float(magnitudes.max())):
            return gap / (float(magnitudes.mean(dtype=np.float64)) or 1.0)
    if not (gaps := _gaps(wanted, got)).any():
        return 0.0
    size = (float(_magnitudes(wanted).mean(dtype=np.float64)) if wanted.dtype.kind == "f" else 0.0) or 1.0
    return float(np.where(np.isinf(gaps), size, gaps).mean(dtype=np.float64)) / size


def as_array(value: Any) -> Array:
    """The numbers of a tensor, a sequence, a map or an optional, in a type that is quick to compute with."""
    if not isinstance(value, np.ndarray):
        value = np.concatenate([array.ravel() for array in _arrays(value)] or [np.empty(0)])
    array: Array = value
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, list):
        yield from (array for item in value for array in _arrays(item))
    elif value is not None:
        yield np.asarray(list(value.values()) if isinstance(value, dict) else value)


def _layout(value: Any) -> object:
    """Everything about a value except its numbers: its shape and type, or those of its items."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    return [_layout(item) for item in value] if isinstance(value, list) else list(value or ())


def _is_equal(wanted: Array, got: Array) -> bool:
    """Most tensors differ within their first few numbers, so those are compared first."""
    return np.array_equal(wanted.flat[:64], got.flat[:64]) and np.array_equal(wanted, got)


def _is_plain(array: Array, size: float) -> bool:
    """A quick proof that it holds no NaN, infinity or mask. `size` is its largest magnitude."""
    return size < -_MASK or (math.isfinite(size) and size <= _MASK_RATIO * float(array.max()))


def _gaps(wanted: Array, got: Array) -> Array:
    """How far apart each pair of numbers is: infinitely, if one is NaN or infinite, or if their type is exact."""
    if wanted.dtype.kind != "f":
        return np.where(wanted == got, 0, np.inf)
    agree = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
    gaps = np.where(agree, 0, np.nan_to_num(_distances(wanted, got), nan=np.inf, posinf=np.inf))
    if cap := _cap(wanted):  # a masked number is judged by its own size
        gaps = gaps / np.maximum(np.nan_to_num(wanted, neginf=0) / -max(cap, 1), 1)
    return gaps


def _distances(wanted: Array, got: Array) -> Array:
    with np.errstate(all="ignore"):
        distances = np.asarray(wanted - got)
    np.abs(distances, out=distances)
    return distances


def _magnitudes(array: Array) -> Array:
    """Absolute values, with NaNs and infinities as 0, and masks cut down to the size of the other numbers."""
    return np.asarray(np.minimum(np.nan_to_num(np.abs(array), posinf=0), _cap(array) or np.inf))


def _cap(array: Array) -> float | None:
    """The size of the other numbers, if some are a mask."""
    if not (low := float(np.fmin.reduce(array, axis=None, initial=0))) < _MASK:
        return None
    rest = array[np.isfinite(array) & (array >= _MASK)]
    size = float(np.abs(rest).max(initial=0))
    return (size or 1.0) if -low > _MASK_RATIO * size and rest.size else None
