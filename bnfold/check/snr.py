"""The signal-to-noise ratio, by which a lossy model is judged.

The signal is an output's variance over all samples. Where an output holds things of different sizes, such as boxes
beside scores, the large ones would hide any noise in the small ones. So each such part is judged by its own variance.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.errors import BadInput

Results = Sequence[Mapping[str, Array]]  # the tensors of each sample, by name

_GAP = 4  # two parts are judged apart if all deviations in one are this many times those in the other


class Part(NamedTuple):
    """Some positions along one axis of an output, or all of it."""

    name: str
    axis: int = 0
    positions: tuple[int, ...] | None = None

    def of(self, result: Mapping[str, Array]) -> Array:
        array = np.asarray(result[self.name])
        return (array if self.positions is None else array.take(self.positions, self.axis)).astype(np.float64)

    def __str__(self) -> str:
        if self.positions is None:
            return self.name
        first, last = self.positions[0], self.positions[-1]
        cut = f"{first}:{last + 1}" if last - first < len(self.positions) else f"{len(self.positions)} from {first}"
        return f"{self.name}[{':, ' * self.axis}{cut}]"


class Signal:
    """What the original gave, ready to be compared with."""

    def __init__(self, wanted: Results) -> None:
        self.wanted = wanted
        self.variances = {part: _variance(part, wanted) for name in wanted[0] for part in _parts(name, wanted)}

    def noise(self, got: Results, start: int = 0) -> dict[Part, float]:
        """Each part's mean square error over its variance. `got` may hold only some samples, from `start` on."""
        ratios = {}
        for part, variance in self.variances.items():
            total, count = 0.0, 0
            for ours, theirs in zip(self.wanted[start:], got, strict=False):
                is_alike = np.shape(ours[part.name]) == np.shape(theirs[part.name])
                errors = _errors(part.of(ours), part.of(theirs)) if is_alike else np.array(np.inf)
                total, count = total + float(np.square(errors).sum()), count + errors.size
            ratios[part] = total and (total / count / variance if variance else math.inf)
        return ratios


def check_min_snr(least: float) -> None:
    if not math.isfinite(least):
        raise BadInput(f"--min-snr must be a number of decibels, not {least}")


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


def _errors(wanted: Array, got: Array) -> Array:
    """An infinity or a NaN must be met exactly."""
    with np.errstate(invalid="ignore"):
        is_same = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
        return np.where(is_same, 0, np.nan_to_num(got - wanted, nan=np.inf, posinf=np.inf, neginf=np.inf))


def _variance(part: Part, wanted: Results) -> float:
    """A part that never varies is judged by its size."""

    def finite() -> Iterator[Array]:
        return (values[np.isfinite(values)] for values in map(part.of, wanted))

    count = max(sum(values.size for values in finite()), 1)
    mean = sum(float(values.sum()) for values in finite()) / count
    variance = sum(float(np.square(values - mean).sum()) for values in finite()) / count
    return variance if variance > 1e-24 * mean**2 else mean**2


def _parts(name: str, wanted: Results) -> list[Part]:
    """An output's parts, along its second or its last axis.

    They are found from the values and not from a final Concat, since tools write that in many ways.
    """
    arrays = [np.asarray(result[name]) for result in wanted]
    rank = arrays[0].ndim
    for axis in sorted({1, rank - 1}) if rank > 1 and {array.ndim for array in arrays} == {rank} else ():
        if len({array.shape[axis] for array in arrays}) == 1 and all(array.size for array in arrays):
            groups = _divided(np.arange(arrays[0].shape[axis]), *_sizes(arrays, axis))
            if len(groups) > 1:
                return [Part(name, axis, tuple(group.tolist())) for group in sorted(groups, key=min)]
    return [Part(name)]


def _sizes(arrays: Sequence[Array], axis: int) -> tuple[Array, Array]:
    """For each position along the axis, its deviation, and whether it stays between 0 and 1 as a score does."""
    count, sums, squares, is_score = 0, np.zeros(1), np.zeros(1), np.ones(1, bool)
    for array in arrays:
        rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).astype(np.float64)
        rows[~np.isfinite(rows)] = 0
        count, sums, squares = count + rows.shape[1], sums + rows.sum(1), squares + np.square(rows).sum(1)
        is_score = is_score & (rows.min(1) >= 0) & (rows.max(1) <= 1)
    return np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0)), is_score


def _divided(positions: Array, deviations: Array, is_score: Array) -> list[Array]:
    """Split positions into groups at each large gap between their deviations.

    A gap counts if it separates scores from other values, or if all on one side of it come before those on the other.
    """
    ordered = positions[np.argsort(deviations[positions], kind="stable")]
    sizes = deviations[ordered]
    for cut in np.flatnonzero(sizes[1:] > _GAP * sizes[:-1])[::-1] + 1:
        small, large = np.sort(ordered[:cut]), np.sort(ordered[cut:])
        if is_score[small].all() and not is_score[large].any():
            return [small, *_divided(large, deviations, is_score)]
        # Among scores, those of a rare class are small because they matter little.
        if (small[-1] < large[0] or large[-1] < small[0]) and not is_score[positions].all():
            return [*_divided(small, deviations, is_score), *_divided(large, deviations, is_score)]
    return [positions]
