"""What a rule is, and the rules for operators that compute.

A rule gets a node with a batched input. It returns the outputs' layout, or None if they are not batched, and edits
the node so that each sample gets what the original would give it. Where samples would mix, it raises Unbatchable.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from bnfold.graph.batching.tracker import MIXES, Layout, Tracker, Unbatchable
from bnfold.graph.nodes import BATCHNORM, attribute, op, operand, required, results
from bnfold.graph.operators import Tag, tagged

Rule = Callable[[Tracker, ir.Node], Layout | list[Layout] | None]
RULES: dict[str, Rule] = {}

_ONE_AXIS_OPSET = 13  # before it, a Softmax works along all axes from the one that it names


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def named_axes(t: Tracker, node: ir.Node, index: int = 1) -> list[int]:
    """From the attribute `axes` or, in later opsets, from an input."""
    if (value := operand(node, index)) is None:
        return list(attribute(node, "axes", ()))
    if (axes := t.analysis.constant(value)) is None:
        raise Unbatchable("has axes that are computed at run time")
    return list(np.ravel(axes).tolist())


def together(t: Tracker, node: ir.Node, operands: Sequence[int], along: int) -> Layout:
    """The layout that operands of one rank come to share, in a node that works along one axis."""
    leader = t.leader(node, operands)
    layout = t.settle(node, leader, lambda axis: axis != along % t.rank(node, leader))
    for index in operands:
        t.align(node, index, layout)
    return layout


def _on_axes(t: Tracker, node: ir.Node, axes: Mapping[int, int]) -> Layout:
    """Put the batch of each input on the axis that the operator expects. `axes` maps input indices to those."""
    given = {index: axis for index, axis in axes.items() if operand(node, index)}
    leader = t.leader(node, given)
    layout = t.settle(node, leader, lambda axis: axis == given[leader])
    for index, axis in given.items():
        t.align(node, index, layout.on(axis))
    return layout


def _broadcast(t: Tracker, node: ir.Node, operands: Sequence[int], last_axes: int = 0) -> Layout:
    """The layout after numpy-style broadcasting. The batch must not lie on the last `last_axes` axes."""
    ranks = {index: t.rank(node, index) for index in operands}
    leader = t.leader(node, operands)
    own = t.shape(required(node, leader))
    others = [t.shape(required(node, index)) for index in operands]

    def stays_apart(axis: int) -> bool:
        back = axis - len(own)
        return back < -last_axes and all(len(s) < -back or s[back] in (1, own[axis]) for s in others)

    layout = t.settle(node, leader, stays_apart)
    for index, rank in ranks.items():
        t.align(node, index, layout.on(layout.axis - len(own) + rank), broadcasts=True)
    return layout.on(layout.axis - len(own) + max(ranks.values()))


@rule(*tagged(Tag.ELEMENTWISE))
def elementwise(t: Tracker, node: ir.Node) -> Layout:
    return _broadcast(t, node, [index for index, value in enumerate(node.inputs) if value])


@rule("CastLike")
def cast_like(t: Tracker, node: ir.Node) -> Layout | None:
    return t.layouts.get(required(node))


@rule("Dropout")
def dropout(t: Tracker, node: ir.Node) -> Layout:
    return t.data(node)


@rule("QuantizeLinear", "DequantizeLinear")
def quantization(t: Tracker, node: ir.Node) -> Layout:
    scales = t.shape(required(node, 1))
    if len(scales) > 1:
        raise Unbatchable("has scales for blocks of a fixed batch")
    return t.data(node, avoiding=[] if scales in ((), (1,)) else [attribute(node, "axis", 1)])


@rule(BATCHNORM)
def batchnorm(t: Tracker, node: ir.Node) -> Layout:
    if attribute(node, "training_mode") or len(results(node)) > 1:
        raise Unbatchable("is in training mode and takes statistics over the batch, so samples would mix")
    return t.data(node, avoiding=range(1, 1 + t.rank(node, 1)))


@rule(*tagged(Tag.BATCH_FIRST))
def batch_first(t: Tracker, node: ir.Node) -> Layout:
    if len(results(node)) > 1:
        raise Unbatchable("gives positions that count through the whole batch")
    return _on_axes(t, node, {0: 0})


@rule("GridSample")
def grid_sample(t: Tracker, node: ir.Node) -> Layout:
    return _on_axes(t, node, {0: 0, 1: 0})


@rule("DeformConv")
def deformable_conv(t: Tracker, node: ir.Node) -> Layout:
    return _on_axes(t, node, {0: 0, 2: 0, 4: 0})


@rule("Attention")
def attention(t: Tracker, node: ir.Node) -> Layout:
    mask = operand(node, 3)
    has_batch = mask is not None and len(t.shape(mask)) == 4
    return _on_axes(t, node, {index: 0 for index in range(len(node.inputs)) if index != 3 or has_batch})


@rule(*tagged(Tag.RECURRENT))
def recurrent(t: Tracker, node: ir.Node) -> list[Layout]:
    axis = 0 if attribute(node, "layout") else 1
    layout = _on_axes(t, node, {0: axis, 4: 0, 5: axis, 6: axis})
    return [layout.on(2 * axis), layout.on(axis), layout.on(axis)]


@rule("Gemm")
def gemm(t: Tracker, node: ir.Node) -> Layout:
    t.leader(node, [0, 2])
    if 0 not in t.batched(node):
        raise Unbatchable("takes only its bias from the samples")
    layout = t.settle(node, 0, lambda axis: axis == attribute(node, "transA", 0))
    if operand(node, 2):
        t.align(node, 2, layout.on(t.rank(node, 2) - 2), broadcasts=True)
    return layout.on(0)


@rule("MatMul", "MatMulInteger", "QLinearMatMul")
def matmul(t: Tracker, node: ir.Node) -> Layout:
    right = 3 if op(node) == "QLinearMatMul" else 1
    first, second = t.rank(node), t.rank(node, right)
    if t.batched(node) == [0] and second <= 2:
        return t.data(node, avoiding=[-1])
    if min(first, second) < 2:
        raise Unbatchable(MIXES)
    if t.batched(node) == [right] and first == 2:
        return t.settle(node, right, lambda axis: axis != second - 2)
    return _broadcast(t, node, [0, right], last_axes=2)


@rule("Einsum")
def einsum(t: Tracker, node: ir.Node) -> Layout:
    terms, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        raise Unbatchable("does not name the axes of its result")
    labels = [_labels(term, t.rank(node, index)) for index, term in enumerate(terms.split(","))]
    kept, leader = _labels(result, len(t.shape(node.outputs[0]))), t.leader(node, range(len(labels)))
    layout = t.settle(node, leader, lambda axis: labels[leader][axis] in kept)
    label = labels[leader][layout.axis]
    for index, own in enumerate(labels):
        if own.count(label) > 1:
            raise Unbatchable(MIXES)
        t.align(node, index, layout.on(own.index(label) if label in own else -1), broadcasts=True)
    return layout.on(kept.index(label))


def _labels(term: str, rank: int) -> list[str | int]:
    """The letter of each axis, or for one under an ellipsis, its place from the end of that."""
    front, _, back = term.partition("...")
    return [*front, *range(len(front) + len(back) - rank, 0), *back]


@rule(*tagged(Tag.REDUCTION, Tag.REDUCES))
def reduction(t: Tracker, node: ir.Node) -> Layout:
    rank = t.rank(node)
    named: Iterable[int] = [attribute(node, "axis", 0)] if op(node).startswith("Arg") else named_axes(t, node)
    if not named and not attribute(node, "noop_with_empty_axes"):
        named = range(rank)
    axes = {axis % rank for axis in named}
    layout = t.data(node, avoiding=axes)
    if attribute(node, "keepdims", 1):
        return layout
    return layout.on(layout.axis - sum(axis < layout.axis for axis in axes))


@rule("Hardmax", "LogSoftmax", "Softmax")
def softmax(t: Tracker, node: ir.Node) -> Layout:
    if t.analysis.opset >= _ONE_AXIS_OPSET:
        return t.data(node, avoiding=[attribute(node, "axis", -1)])
    return t.data(node, avoiding=range(t.rank(node))[attribute(node, "axis", 1) :])


@rule("LayerNormalization", "RMSNormalization")
def layer_norm(t: Tracker, node: ir.Node) -> Layout:
    layout = t.data(node, avoiding=range(t.rank(node))[attribute(node, "axis", -1) :])
    for index in (index for index in (1, 2) if operand(node, index)):  # the scale and the bias broadcast
        t.align(node, index, layout.on(layout.axis - t.rank(node) + t.rank(node, index)), broadcasts=True)
    return layout


@rule("LpNormalization", "Split", "TopK")
def along_one_axis(t: Tracker, node: ir.Node) -> Layout:
    return t.data(node, avoiding=[attribute(node, "axis", 0 if op(node) == "Split" else -1)])


@rule("CumSum")
def cumulative_sum(t: Tracker, node: ir.Node) -> Layout:
    return t.data(node, avoiding=named_axes(t, node))


@rule("Trilu")
def triangle(t: Tracker, node: ir.Node) -> Layout:
    return t.data(node, avoiding=[-2, -1])


@rule("OneHot")
def one_hot(t: Tracker, node: ir.Node) -> Layout:
    layout = t.data(node)
    return layout.on(layout.axis + (attribute(node, "axis", -1) % (t.rank(node) + 1) <= layout.axis))
