"""What runtimes do quickly. The passes know what is exact, and ask here whether it pays.

Costs are in multiplications of a convolution. `python -m benchmarks.costs` measures each fact. The figures in the
comments are from onnxruntime 1.32, on one thread of an AMD EPYC with AVX2.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim
from bnfold.algebra.linear import Linear
from bnfold.algebra.window import Taps
from bnfold.graph.cost import NOMINAL_SIZE

# Runtimes work on blocks of channels, of 16 with AVX-512. A bottleneck of 50 channels takes 1.4x as long as one of 64,
# and groups of 12 channels 1.1x as long as groups of 16.
CHANNEL_BLOCK = 16
_GROUP_BLOCK = 8

# An operator's cost per element of its input or output, whichever is larger. Measured in onnxruntime and OpenVINO:
# Resize 6 to 42, pools 4 to 7, ReduceMean 7 to 12, Add 8, and one more tensor between two layers 7 to 8.
RESAMPLING_COST = {"Resize": 16, "Upsample": 16, "AveragePool": 8, "GlobalAveragePool": 4, "ReduceMean": 4}
ADD_COST = 8
_STORE_COST = 16
# What a new node must save. Starting one measures 33,000 to 52,000, and the rest is a margin for the other estimates.
_NODE_COST = 2**21

MOST_COPIED_PARTS = 4  # each takes a node of its own. A Transpose for each of 4 parts is as fast as one for all

# onnxruntime's 2D Conv computes several neighbors of a row at once. An output that is alone in its row, or that reads
# padding on its left or right, is computed by itself. So a 65x1 Conv on 256x1 takes 1.9x as long if it pads by itself.
_LONE_OUTPUT = 3  # how many times as long such an output takes
_SHORT_KERNEL = 7  # on a row of 256, a 1x7 Conv that pads takes 0.88x as long as after a Pad, and a 1x65 Conv 1.12x
_DEPTHWISE_1D = 8  # for the multiplications of a depthwise Conv in 1D; whole layers take 3.4x to 3.8x as long as in 2D
_FILTERS_PER_THREAD = 64  # its threads divide a row only into sets of this many filters
_RELAYOUT_COST = 32  # for each number that leaves the blocked layout and returns; around a Pad it measures 28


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
    """Slices and a Concat take 0.87x as long as a ScatterND of 256 numbers in 4,096, and 1.2x with 256 in 65,536."""
    return writes >= 256 and size <= 16 * writes


def copies_quickly(run: int) -> bool:
    """A Concat takes 1.3x as long if it copies runs of 16 numbers as with runs of 1,024, and 3.4x with runs of 4."""
    return run >= 16


def transposes_quickly(order: Sequence[int]) -> bool:
    """onnxruntime moves one axis, while the others keep their order, 12 times as fast as it permutes freely."""
    return any((rest := [axis for axis in order if axis != moved]) == sorted(rest) for moved in order)


def border_cost(layer: Linear, sizes: Sequence[Dim]) -> float:
    """How many times as long a layer takes as its multiplications suggest, on an input of these spatial sizes."""
    if len(sizes) != 2 or not layer.window.is_explicit or _is_one_row(layer, sizes):
        return 1
    rows, columns = (_inside(taps, size) for taps, size in zip(layer.window.axes, sizes, strict=True))
    if len(columns) == 1:
        return float(_LONE_OUTPUT * rows.mean() * columns.mean())
    if layer.window.kernel[1] <= _SHORT_KERNEL:
        return 1
    return float(rows.mean() * np.where(columns < 1, _LONE_OUTPUT * columns, 1).mean())


def _is_one_row(layer: Linear, sizes: Sequence[Dim]) -> bool:
    """onnxruntime computes a column of outputs as if it were a row, but only without padding, strides and dilation."""
    is_plain = all(taps == Taps(taps.number) for taps in layer.window.axes)
    return is_plain and sizes[-1] == layer.window.kernel[-1]


def _inside(taps: Taps, size: Dim) -> Array:
    """For the outputs along an axis, or an even sample of them, the share of its taps that are not in the padding."""
    length = size if isinstance(size, int) else max(NOMINAL_SIZE, taps.span)
    count = max(taps.outputs(length), 1)
    starts = np.linspace(0, count - 1, min(count, 4096)).round() * taps.stride - taps.before
    first, end = (np.ceil((edge - starts) / taps.dilation).clip(0, taps.number) for edge in (0, length))
    return np.asarray((end - first) / taps.number)


def keeps_speed_with_padding(apart: Linear, padded_sizes: Sequence[Dim], whole: Linear, sizes: Sequence[Dim]) -> bool:
    """Whether a Conv that pads by itself is as fast as a Pad and a Conv apart."""
    pad = _RELAYOUT_COST * apart.inputs * math.prod(taps.stride for taps in apart.window.axes) / apart.cost
    return border_cost(whole, sizes) <= border_cost(apart, padded_sizes) + pad


def gain_along_width(layer: Linear, sizes: Sequence[Dim], as_row: Linear) -> float:
    """What a Conv over a sequence, in 1D or on a width of 1, saves for each output by running on a height of 1."""
    is_depthwise = layer.groups == layer.inputs == layer.outputs and layer.groups % _GROUP_BLOCK == 0
    before, after = border_cost(layer, sizes), border_cost(as_row, (1, sizes[0]))
    if len(sizes) == 2 and _is_one_row(layer, sizes):
        return 0
    if not is_depthwise and layer.groups == 1 and layer.outputs <= _FILTERS_PER_THREAD:
        return -layer.cost  # it would be left with one thread
    if len(sizes) == 1 and is_depthwise:
        before = _DEPTHWISE_1D
    return (before - after) * layer.cost


def relayout_cost(numbers: int) -> int:
    """The cost of a new node that changes a tensor's layout before or after a Conv."""
    return _NODE_COST + _RELAYOUT_COST * numbers // 2
