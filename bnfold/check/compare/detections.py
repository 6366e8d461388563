"""Detections that only change places are equal: where scores tie, rounding decides their order."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.properties import TensorProperties
from bnfold.check.runtime import Tensors

_SAME = 1e-4  # rows that are this near, relative to each column's size, have kept their place
_MOST_WORK = 10**9  # numbers compared, as matching takes quadratic time


def in_same_order(wanted: Tensors, got: Tensors, properties: Mapping[str, TensorProperties]) -> Tensors:
    """`got`, with its detections in the order of `wanted`. Tensors that list the same detections move together."""
    groups = defaultdict(list)
    for name, array in got.items():
        is_alike = isinstance(array, np.ndarray) and array.size and array.shape == np.shape(wanted[name])
        if is_alike and array.dtype.kind in "biuf" and (leading := _leading(array.shape, properties[name].rankings)):
            groups[leading].append(name)
    got = dict(got)
    for leading, names in groups.items():
        left, right = (
            np.concatenate([side[name].reshape(*leading, -1) for name in names], -1, dtype=np.float64)
            for side in (wanted, got)
        )
        order = np.array([_match(left[index], right[index]) for index in np.ndindex(leading[:-1])])
        for name in names:
            rows = got[name].reshape(*order.shape, -1)
            got[name] = np.take_along_axis(rows, order[..., None], 1).reshape(got[name].shape)
    return got


def _leading(shape: tuple[int, ...], rankings: frozenset[int | None]) -> tuple[int, ...]:
    """The shape up to and including the axis of detections, if there is one."""
    axes = [axis for axis, length in enumerate(shape) if length in rankings]
    if None in rankings and shape:
        axes.append(int(len(shape) > 2))
    return shape[: axes[0] + 1] if axes else ()


def _match(wanted: Array, got: Array) -> Array:
    """For each wanted row, the nearest one that is still free."""
    wanted, got = np.nan_to_num(wanted, posinf=0, neginf=0), np.nan_to_num(got, posinf=0, neginf=0)
    sizes = np.abs(wanted).max(axis=0)
    wanted, got = (rows / np.where(sizes, sizes, 1) for rows in (wanted, got))
    order, moved = np.arange(len(wanted)), np.flatnonzero(np.abs(got - wanted).max(axis=1) > _SAME)
    free, taken = got[moved], np.zeros(len(moved))
    for row in moved if len(moved) * free.size <= _MOST_WORK else ():
        nearest = np.argmin(np.abs(free - wanted[row]).sum(axis=1) + taken)
        order[row], taken[nearest] = moved[nearest], np.inf
    # Callers rely on the best coming first, so what is sorted must stay sorted.
    is_sorted = (np.diff(wanted, axis=0) <= 0).all(axis=0)
    return np.arange(len(wanted)) if (np.abs(got - wanted)[:, is_sorted] > 100 * _SAME).any() else order
