"""Which sizes to try for the dimensions that a model leaves open."""

from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

Dim = TypeVar("Dim", bound=Hashable)

_STRIDE = 32  # many networks need a multiple of this
_SIZES = (64, 224, 256, 320, 512, 640, 32, 16, 8, 4, 3, 2, 1)


def first_guesses(batches: Collection[Dim], others: Collection[Dim]) -> list[dict[Dim, int]]:
    """Sizes for a first sample, to be tried in order until the model runs."""
    return [dict.fromkeys(batches, 1) | dict.fromkeys(others, size) for size in (_SIZES if others else _SIZES[:1])]


def variations(
    first: Mapping[Dim, int], batches: Collection[Dim], thorough: bool = False
) -> list[list[dict[Dim, int]]]:
    """For each further sample, sizes to be tried in order. A model may well run on none of a list.

    The first list changes every size, and the rest, which exist only if more than the batch is open, are uneven.
    """
    others = [dim for dim in first if dim not in batches]
    more = {dim: 3 if size == 2 else 2 for dim, size in first.items() if dim in batches}

    def moved(*steps: int) -> dict[Dim, int]:
        return {**first, **{dim: max(first[dim] + steps[n % len(steps)], 1) for n, dim in enumerate(others)}}

    changes = [moved(_STRIDE, 2 * _STRIDE), moved(_STRIDE), {**first, **{dim: 2 * first[dim] for dim in others}}]
    changes.append(moved(-1))
    # Halved again and again, 65 stays odd where a layer rounds up, and 63 where it rounds down.
    uneven = [[moved(1, -1), moved(1)], [moved(-1, 1), moved(-1)]]
    if thorough:  # sizes that turn odd further in, and small ones, where borders count
        small = [{**first, **{dim: first[dim] // part + 1 for dim in others}} for part in (16, 8, 2)]
        uneven += [[moved(2, 4)], [moved(8, 16)], small, small[1:]]
    return [[sizes | more for sizes in changes], *(uneven if others else [])]
