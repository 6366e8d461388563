"""What runtimes do quickly. The passes know what is exact, and ask here whether it pays.

Costs are in multiplications of a convolution. The limits were measured on x86 CPUs, in onnxruntime and OpenVINO.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.algebra.linear import Linear

# Runtimes work on this many channels at once, and can take twice as long over a width that is no multiple of it.
CHANNEL_BLOCK = 16
_GROUP_BLOCK = 8

# What an operator costs for each number on its larger side.
RESAMPLING_COST = {"Resize": 16, "Upsample": 16, "AveragePool": 8, "GlobalAveragePool": 4, "ReduceMean": 4}
ADD_COST = 8
_STORE_COST = 16  # of writing a number in one layer and reading it in the next
_NODE_COST = 2**21  # of starting a node

MOST_COPIED_PARTS = 4  # each part of a tensor takes a copy of its own, and more of them take longer than one long copy


class Width(NamedTuple):
    """The channels of one tensor, which a layer divides into equal groups."""

    channels: Array
    groups: int = 1


def rounded_up(needed: Array, widths: Sequence[Width], preference: Array) -> Array:
    """The needed channels, and as many others as it takes to give every tensor a width that runs fast."""
    kept, widths = needed.copy(), sorted(widths, key=lambda width: width.channels.size)
    while (width := next((width for width in widths if _missing(kept, width).any()), None)) is not None:
        for channels, missing in zip(width.channels.reshape(width.groups, -1), _missing(kept, width), strict=True):
            spare = channels[~kept[channels]]
            kept[spare[np.lexsort([spare, -preference[spare]])[:missing]]] = True
    return kept


def _missing(kept: Array, width: Width) -> Array:
    """How many more channels each group needs."""
    counts, size = kept[width.channels].reshape(width.groups, -1).sum(axis=1), width.channels.size // width.groups
    unit = math.lcm(CHANNEL_BLOCK // math.gcd(CHANNEL_BLOCK, width.groups), 1 if size % _GROUP_BLOCK else _GROUP_BLOCK)
    return np.asarray(min(size, unit * max(1, math.ceil(counts.max() / unit))) - counts)


def spreading_pays(layer: Linear, filters: int, positions: int) -> bool:
    """Whether to compute only some filters of a layer, and have a 1x1 layer put them in their places."""
    cost = filters * (layer.cost // layer.outputs + layer.outputs + _STORE_COST)
    return cost <= 0.8 * layer.cost and (layer.cost - cost) * positions >= _NODE_COST


def is_large_scatter(writes: int, size: int) -> bool:
    """Slices and a Concat are more nodes than a ScatterND, and copy the whole tensor twice, so it must write much."""
    return writes >= 256 and size <= 16 * writes


def copies_quickly(run: int) -> bool:
    """Whether a Concat is fast on parts of which this many numbers lie side by side."""
    return run >= 16


def transposes_quickly(order: Sequence[int]) -> bool:
    """onnxruntime moves one axis, while the others keep their order, several times as fast as it permutes freely."""
    return any((rest := [axis for axis in order if axis != moved]) == sorted(rest) for moved in order)
