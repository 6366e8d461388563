"""Channels that share a fate, and how many of them to keep so that runtimes stay fast."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array

BLOCK = 16  # runtimes work on this many channels at once, and can take twice as long over a width that is no multiple
_GROUP_BLOCK = 8


class Width(NamedTuple):
    """The channels of one tensor, which a layer divides into equal groups."""

    channels: Array
    groups: int = 1


def classes(count: int, ties: Iterable[tuple[Array, Array]]) -> Array:
    """For each of `count` channels, the lowest of all that it is tied to, directly or not."""
    lowest = np.arange(count)
    first, second = np.concatenate([np.zeros((2, 0), int), *map(np.stack, ties)], axis=1)
    while (first != second).any():
        np.minimum.at(lowest, np.maximum(first, second), np.minimum(first, second))
        while (lowest != (further := lowest[lowest])).any():
            lowest = further
        first, second = lowest[first], lowest[second]
    return lowest


def rounded_up(needed: Array, widths: Sequence[Width], preference: Array) -> Array:
    """The needed channels, and as many others as it takes to give every tensor a good width."""
    kept, widths = needed.copy(), sorted(widths, key=lambda width: width.channels.size)
    while (width := next((width for width in widths if _missing(kept, width).any()), None)) is not None:
        for channels, missing in zip(width.channels.reshape(width.groups, -1), _missing(kept, width), strict=True):
            spare = channels[~kept[channels]]
            kept[spare[np.lexsort([spare, -preference[spare]])[:missing]]] = True
    return kept


def _missing(kept: Array, width: Width) -> Array:
    """How many more channels each group needs."""
    counts, size = kept[width.channels].reshape(width.groups, -1).sum(axis=1), width.channels.size // width.groups
    unit = math.lcm(BLOCK // math.gcd(BLOCK, width.groups), 1 if size % _GROUP_BLOCK else _GROUP_BLOCK)
    return np.asarray(min(size, unit * max(1, math.ceil(counts.max() / unit))) - counts)
