"""How long a model's dynamic dimensions must be for a sample to reach all its weights, and what that costs.

On a short input, the outer taps of a wide kernel read only padding. And where strides leave a single position, all that
works along the positions, such as attention, has no effect.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.dims import Shape, fixed
from bnfold.check.inputs.cases import STEP
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.cost import multiplications
from bnfold.graph.nodes import all_nodes, attribute, op, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.layers import read_window

_WINDOWED = frozenset({"Conv", "AveragePool", "MaxPool", "LpPool"})
_USUAL = 3 * STEP  # the length that the usual samples reach
_LONG = {1: 8192, 2: 1024, 3: 256}  # by the number of dynamic dimensions; any real network has room in these
_AFFORDABLE = 10**10  # multiplications for a sample
_LEAST_STEP = 4


class Extent(NamedTuple):
    step: int = STEP  # samples that are a few steps long suffice, and are quick to run
    longer: int | None = None  # the length of one more sample, if they do not suffice


def extent_of(
    model: ir.Model, analysis: Analysis, shapes_at: Callable[[int], Mapping[ir.Value, Shape]], rank: int, grows: bool
) -> Extent:
    """`shapes_at` gives the inputs, of which each has at most `rank` dimensions of the length given.

    `grows` says that their values set the size of later tensors, as a text sets the length of its speech.
    """
    nodes = [node for node in all_nodes(model) if node.outputs and node not in analysis.invalid]
    if not (sliding := {node: axes for node in nodes if (axes := _dynamic_axes(analysis, node))}):
        return Extent()
    with suppress(BadInput):  # a constant may be too large at these sizes
        usual = Analysis(model, shapes_at(_USUAL))
        needs = {node: _needed_length(usual, node, axes, _USUAL) for node, axes in sliding.items()}
        if short := [node for node, need in needs.items() if need is None]:
            length = _LONG[min(rank, max(_LONG))]
            long = Analysis(model, shapes_at(length))
            if (longer := max(_needed_length(long, node, sliding[node], length) or 0 for node in short)) > _USUAL:
                return Extent(longer=longer)
        counts = fixed(multiplications(usual, node) for node in nodes if has(node, Tag.LAYER))
        cost = sum(counts) if counts is not None and not short else math.inf if grows else 0
        return Extent(_affordable_step(cost, rank, max(need or 0 for need in needs.values())))
    return Extent()


def _affordable_step(cost: float, rank: int, need: int) -> int:
    step = STEP
    while cost > _AFFORDABLE and step > _LEAST_STEP and 3 * step // 2 >= need:
        step, cost = step // 2, cost / 2**rank
    return step


def _dynamic_axes(analysis: Analysis, node: ir.Node) -> list[int]:
    """The axes of dynamic length that a node slides along or pads, other than the first."""
    if op(node) == "STFT":
        return [1]
    if op(node) != "Pad" and op(node) not in _WINDOWED:
        return []
    shape = analysis.shape(required(node)) or ()
    return [axis for axis in range(1 if op(node) == "Pad" else 2, len(shape)) if not isinstance(shape[axis], int)]


def _needed_length(sized: Analysis, node: ir.Node, axes: list[int], length: int) -> int | None:
    """An upper estimate, in proportion to the `length` that `sized` assumes. None if that is not known to suffice."""
    try:
        demands = list(_demands(sized, node, axes))
    except Blocked:
        return None
    if any(size < least for size, least in demands):
        return None
    return max((math.ceil((least + 1) * length / size) for size, least in demands), default=0)


def _demands(sized: Analysis, node: ir.Node, axes: list[int]) -> Iterator[tuple[int, int]]:
    """Sizes of a node's input and output, each with the least that it should be."""
    given, result = (fixed(sized.shape(value)) for value in (required(node), node.outputs[0]))
    if not (given and result):
        raise Blocked("works on a tensor whose size is not known")
    padding = [new - old for old, new in zip(given, result, strict=False)] if op(node) == "Pad" else [0] * len(given)
    if op(node) in _WINDOWED:
        kernel = attribute(node, "kernel_shape") or (fixed(sized.shape(required(node, 1))) or ())[2:]
        padding[2:] = (max(taps.before, taps.after) for taps in read_window(sized, node, kernel).axes)
    for axis, amount in enumerate(padding):
        if axis in axes:
            yield from ((given[axis], max(amount, 0) + 1), (result[axis], 2))
