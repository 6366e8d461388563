"""The transform `scale * x + shift`, which is all that a BatchNorm is at inference."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import Shape, fixed, product, ratio

Array = NDArray[Any]

_LARGEST_MAP = 2**24


class Affine:
    """A transform whose float64 scale and shift broadcast against a tensor, so axes count from the end.

    Both have size 1 on each axis along which they do not vary, and no leading axes of that size. `sizes` holds the
    length of each axis along which either varies.
    """

    __slots__ = ("is_identity", "scale", "scales", "shift", "shifts", "sizes")

    def __init__(self, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> None:
        self.scale, self.shift = _compact(scale), _compact(shift)
        self.scales: bool = self.scale.ndim > 0 or self.scale.item() != 1
        self.shifts: bool = self.shift.ndim > 0 or self.shift.item() != 0
        self.is_identity = not (self.scales or self.shifts)
        self.sizes = _sizes(self.scale.shape, self.shift.shape)

    @property
    def is_finite(self) -> bool:
        return _is_finite(self.scale) and _is_finite(self.shift)

    def fits(self, shape: Shape | None) -> bool:
        """Whether the transform is known to leave a tensor's shape as it is."""
        dims = shape or ()
        return all(-axis <= len(dims) and dims[axis] == n for axis, n in self.sizes.items())

    def __call__(self, x: Array) -> Array:
        return np.asarray(self.scale * x.astype(np.float64) + self.shift)

    def then(self, after: Affine) -> Affine:
        if self.is_identity or after.is_identity:
            return after if self.is_identity else self
        return Affine(after.scale * self.scale, after.scale * self.shift + after.shift)

    def undoing(self, done: Affine) -> Affine:
        """The transform that gives the same result on a tensor to which `done` was already applied."""
        scale = np.where(self.scale == done.scale, 1.0, self.scale / done.scale) if done.scales else self.scale
        return Affine(scale, self.shift - scale * done.shift)

    def rearranged(self, move: Callable[[Array], Array], rank: int) -> Affine:
        """The transform with `move` applied to scale and shift, each given all `rank` axes."""
        scale, shift = self.scale, self.shift
        return Affine(
            move(_with_rank(scale, rank)) if scale.ndim else scale,
            move(_with_rank(shift, rank)) if shift.ndim else shift,
        )

    def channels(self, axis: int, count: int) -> tuple[Array, Array]:
        """Scale and shift as flat arrays, each with one number for each channel or one for all."""
        if self.sizes not in ({}, {axis: count}):
            raise Blocked("has its channels on another axis")
        return self.scale.ravel(), self.shift.ravel()

    def take(self, positions: slice | Array, axis: int) -> Affine:
        """The transform for a selection of the tensor along a (negative) axis."""
        index = (..., positions, *[slice(None)] * (-axis - 1))
        return self.rearranged(lambda part: part[index] if part.shape[axis] > 1 else part, -axis)

    def reshaped(self, old: Shape, new: Shape) -> Affine:
        return self.rearranged(lambda part: _reshape(part, old, new), len(old))


def along(axis: int, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> Affine:
    """A transform from flat arrays, for a (negative) axis."""
    shape = (-1,) + (1,) * (-axis - 1)
    return Affine(np.asarray(scale).reshape(shape), np.asarray(shift).reshape(shape))


def joined(transforms: Sequence[tuple[slice | Array, Affine]], length: int, axis: int, rank: int) -> Affine:
    """The transform for a whole axis that applies each of `transforms` to its positions, and leaves the rest alone."""
    if length > _LARGEST_MAP:
        raise Blocked("has an axis that is too long to follow", Cause.NO_GAIN)

    def join(parts: list[Array], neutral: float) -> Array:
        parts = [_with_rank(part, rank).swapaxes(0, axis) for part in parts]
        whole = np.full((length, *map(max, zip(*(part.shape[1:] for part in parts), strict=True))), neutral)
        for (positions, _), part in zip(transforms, parts, strict=True):
            whole[positions] = part
        return whole.swapaxes(0, axis)

    return Affine(join([m.scale for _, m in transforms], 1.0), join([m.shift for _, m in transforms], 0.0))


def median(values: Array) -> float:
    """Avoids np.median, whose import of numpy.ma takes longer than folding a small model."""
    ordered = np.sort(values, axis=None)
    return float(ordered[(ordered.size - 1) // 2] + ordered[ordered.size // 2]) / 2


@lru_cache(1024)
def _sizes(*shapes: tuple[int, ...]) -> Mapping[int, int]:
    return {axis - len(shape): n for shape in shapes for axis, n in enumerate(shape) if n != 1}


def _is_finite(part: Array) -> bool:
    return np.count_nonzero(np.isfinite(part)) == part.size if part.ndim else math.isfinite(part)


def _with_rank(part: Array, rank: int) -> Array:
    return part.reshape((1,) * (rank - part.ndim) + part.shape)


def _compact(values: ArrayLike) -> Array:
    array = np.asarray(values, np.float64)
    if array.size == 1:
        return array.reshape(()) if array.ndim else array
    size, shape = array.size, array.shape
    if size and size in shape:  # the usual case, of one axis
        if (first := array.item(0)) == array.item(-1) and not np.count_nonzero(array != first):
            return np.array(first)
        return array if size == shape[0] else array.reshape(shape[shape.index(size) :])
    for axis, length in enumerate(shape):
        if length > 1:
            start = array.take([0], axis)
            array = start if (array == start).all() else array
    while array.ndim and array.shape[0] == 1:
        array = array.reshape(array.shape[1:])
    return array


def _reshape(part: Array, old: Shape, new: Shape) -> Array:
    """A scale or a shift after a reshape.

    Flattened, it is periodic. The result varies along the smallest run of new axes that holds whole periods.
    """
    varying = [axis for axis, length in enumerate(part.shape) if length > 1]
    first, last = varying[0], varying[-1] + 1
    block = fixed(old[first:last])
    runs = [(start, stop, fixed(new[start:stop])) for start, stop in combinations(range(len(new) + 1), 2)]
    candidates = sorted((int(np.prod(run)), start, stop, run) for start, stop, run in runs if run)
    for size, start, stop, run in candidates if block else ():
        copies = ratio(size, product(old[first:last]))
        repeats = ratio(product(old[last:]), product(new[stop:]))
        if not isinstance(repeats, int) and (tiles := ratio(product(old[:first]), product(new[:start]))):
            repeats = copies and ratio(copies, tiles)
        if copies and repeats and isinstance(repeats, int) and ratio(copies, repeats) and size <= _LARGEST_MAP:
            pattern = np.broadcast_to(part.reshape(part.shape[first:last]), block or ()).repeat(repeats)
            return np.tile(pattern, size // pattern.size).reshape(run + (1,) * (len(new) - stop))
    raise Blocked("mixes the channels with an axis of dynamic size", Cause.DYNAMIC)


IDENTITY = Affine()
