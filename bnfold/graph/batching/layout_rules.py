"""Batching rules for data-movement operators, which hold the hard-coded sizes that must be rewritten."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import fixed, may_be_negative, product
from bnfold.graph.batching.rules import named_axes, rule, together
from bnfold.graph.batching.tracker import MIXES, Layout, Tracker, Unbatchable
from bnfold.graph.nodes import attribute, op, operand, required
from bnfold.graph.operators import Tag, tagged
from bnfold.graph.ops.settings import crops, cuts, order_of, resampled_axes

_COMPUTED = "has settings that are computed at run time"
_BATCH_DIMS_OPSET = 12  # from which GatherND has them


@rule("Shape", "Size")
def shape(t: Tracker, node: ir.Node) -> None:
    """Shape and Size still return the sizes at the original batch, so that shape arithmetic is unchanged."""
    axes = range(t.rank(node))[attribute(node, "start") : attribute(node, "end")]
    sizes = t.original_sizes(node, required(node), axes)
    t.rewrite(node, "Identity", sizes if op(node) == "Shape" else t.add(node, "ReduceProd", sizes, keepdims=0))


@rule("Reshape")
def reshape(t: Tracker, node: ir.Node) -> Layout:
    return _retarget(t, node, t.analysis.sizes(operand(node, 1)))


def _retarget(t: Tracker, node: ir.Node, given: Array | None) -> Layout:
    """Make a Reshape's target follow the batch. `given` is what is known of the old target's numbers."""
    old, sizes = t.data(node), t.shape(node.outputs[0])
    if not (places := t.places(required(node), sizes)):
        raise Unbatchable("spreads the batch over several axes, so samples would mix")
    new = replace(places[0], is_guess=len(places) > 1)
    dynamic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int) and axis != new.axis]
    # An entry of 0 copies the input's size, which must not be the batch's.
    if dynamic and (given is None or (old.axis in dynamic and given[old.axis] == 0)):
        raise Unbatchable(_COMPUTED)
    pieces: list[ir.Value | Array] = [
        t.add(node, "Gather", required(node, 1), np.array([axis])) if axis in dynamic else np.array([size])
        for axis, size in enumerate(sizes)
    ]
    if given is None or not any(may_be_negative(given[axis]) for axis in dynamic):
        pieces[new.axis] = np.array([-1])
    elif isinstance(new.per_sample, int):  # a target can hold only one -1
        pieces[new.axis] = t.add(node, "Mul", t.count, np.array([new.per_sample])) if new.per_sample > 1 else t.count
    else:
        raise Unbatchable(_COMPUTED)
    t.rewrite(node, "Reshape", required(node), t.joined(node, pieces))
    return new


@rule("Flatten")
def flatten(t: Tracker, node: ir.Node) -> Layout:
    old, sizes = t.data(node), t.shape(required(node))
    split = len(sizes[: attribute(node, "axis", 1)])
    result = fixed(t.shape(node.outputs[0]))
    if result and split <= old.axis and result[0] == t.size == 1:  # as converters from Keras flatten a batch of 1
        return _retarget(t, node, np.array(result))
    start, end = (0, split) if old.axis < split else (split, len(sizes))
    outer, inner = product(sizes[start : old.axis]), product(sizes[old.axis + 1 : end])
    return Layout(int(old.axis >= split), outer * old.outer, old.inner * inner, old.is_guess)


@rule("Unsqueeze")
def unsqueeze(t: Tracker, node: ir.Node) -> Layout:
    old, rank = t.data(node), len(t.shape(node.outputs[0]))
    added = {axis % rank for axis in named_axes(t, node)}
    return old.on([axis for axis in range(rank) if axis not in added][old.axis])


@rule("Squeeze")
def squeeze(t: Tracker, node: ir.Node) -> Layout:
    old, sizes = t.data(node), t.shape(required(node))
    named = {axis % len(sizes) for axis in named_axes(t, node)}
    if not named and fixed(sizes) is None:
        raise Unbatchable("names no axes, on a tensor of dynamic shape")
    kept = [axis for axis, size in enumerate(sizes) if (axis not in named if named else size != 1)]
    if named and old.axis in kept:
        return old.on(kept.index(old.axis))
    t.rewrite(node, "Reshape", required(node), t.original_sizes(node, required(node), kept))
    return _retarget(t, node, np.array([sizes[axis] for axis in kept], object))


@rule("Transpose")
def transpose(t: Tracker, node: ir.Node) -> Layout:
    old = t.data(node)
    return old.on(order_of(node, t.rank(node)).index(old.axis))


@rule("Concat")
def concat(t: Tracker, node: ir.Node) -> Layout:
    return together(t, node, range(len(node.inputs)), attribute(node, "axis"))


@rule("Expand")
def expand(t: Tracker, node: ir.Node) -> Layout:
    t.leader(node, [0])
    old, new = t.shape(required(node)), t.shape(node.outputs[0])
    added, (length,) = len(new) - len(old), fixed(t.shape(required(node, 1))) or (0,)
    # A length other than 1 cannot be expanded, whatever the target says.
    layout = t.settle(node, 0, lambda axis: old[axis] == new[axis + added] or fixed([old[axis]]) not in (None, (1,)))
    if (place := layout.axis - len(old) + length) >= 0:
        t.with_entry(node, 1, place, np.array([1]))
    return layout.on(layout.axis + added)


@rule("Tile")
def tile(t: Tracker, node: ir.Node) -> Layout:
    if (repeats := t.analysis.sizes(operand(node, 1))) is None:
        raise Unbatchable(_COMPUTED)
    return t.data(node, avoiding=(axis for axis, times in enumerate(repeats) if times != 1))


@rule("Pad")
def pad(t: Tracker, node: ir.Node) -> Layout:
    axes = named_axes(t, node, 3) or range(t.rank(node))
    if (pads := attribute(node, "pads", t.analysis.sizes(operand(node, 1)))) is None:
        raise Unbatchable(_COMPUTED)
    return t.data(node, avoiding=(axis for axis, amount in zip([*axes, *axes], pads, strict=True) if amount != 0))


@rule("Slice")
def slice_(t: Tracker, node: ir.Node) -> Layout:
    axes = named_axes(t, node, 3)
    bounds = [t.analysis.sizes(operand(node, index)) for index in range(1, 5)]
    if any(operand(node, index) and bound is None for index, bound in enumerate(bounds, start=1)):
        return t.data(node, avoiding=axes or range(t.rank(node)))
    sizes = t.shape(required(node))
    found = {axis % len(sizes): cut for axis, cut in cuts(node, bounds).items()}
    whole = [
        axis for axis, cut in found.items() if (cut.start, cut.step, cut.length(sizes[axis])) == (0, 1, sizes[axis])
    ]
    layout = t.data(node, avoiding=found.keys() - whole)
    if layout.axis in whole:
        place, end = list(found).index(layout.axis), 2**31 - 1
        if ends := attribute(node, "ends"):  # before opset 10
            node.attributes.add(ir.AttrInt64s("ends", [*ends[:place], end, *ends[place + 1 :]]))
        else:
            t.with_entry(node, 2, place, np.array([end], t.analysis.info(required(node, 2)).dtype.numpy()))
    return layout


@rule(*tagged(Tag.RESIZE))
def resize(t: Tracker, node: ir.Node) -> Layout:
    old, new = t.shape(required(node)), t.shape(node.outputs[0])
    axes = [axis % len(old) for axis in attribute(node, "axes") or range(len(old))]
    layout = t.data(node, avoiding=axes if crops(node) else resampled_axes(t.analysis, node))
    sizes = operand(node, 3)
    if sizes is None or t.shape(sizes) == (0,) or layout.axis not in axes:
        return layout
    lengths = fixed(old), fixed(new)
    scales = np.divide(lengths[1], lengths[0])[axes] if lengths[0] and lengths[1] else None
    if scales is not None and (scales == scales.round()).all():  # then nothing need be computed at run time
        node.resize_inputs(3)
        node.replace_input_with(2, t.stored(scales.astype(np.float32)))
    else:
        t.with_entry(node, 3, axes.index(layout.axis), t.length(node, required(node), layout.axis))
    return layout


@rule("Gather")
def gather(t: Tracker, node: ir.Node) -> Layout:
    axis = attribute(node, "axis", 0) % t.rank(node)
    if t.batched(node) == [1]:
        indices = t.layouts[required(node, 1)]
        return indices.on(axis + indices.axis)
    layout = t.layouts[required(node)]
    is_flattened = axis == layout.axis == 0 and layout.outer == 1 and layout.inner != 1
    if is_flattened and t.size == 1 and t.shape(required(node, 1))[:1] == (1,):
        return _gather_within_samples(t, node)
    if t.batched(node) != [0]:
        raise Unbatchable("picks from every sample by the indices of every other, so samples would mix")
    layout = t.data(node, avoiding=[axis])
    return layout.on(layout.axis + t.rank(node, 1) - 1) if layout.axis > axis else layout


def _gather_within_samples(t: Tracker, node: ir.Node) -> Layout:
    """`mask[batch_index, position]` is exported as a lookup in the flattened mask. For a batch of 1 that is a row."""
    lengths = [t.piece(node, required(node), axis) for axis in range(t.rank(node))]
    rows = t.add(node, "Reshape", required(node), t.joined(node, [np.array([-1]), *lengths]))
    indices = required(node, 1)
    if indices not in t.layouts:
        t.rewrite(node, "Gather", rows, t.add(node, "Gather", indices, np.array(0)))
        node.attributes.add(ir.AttrInt64("axis", 1))
        return Layout(0)
    if t.layouts[indices] != Layout(0) or t.analysis.opset < _BATCH_DIMS_OPSET:
        raise Unbatchable(MIXES)
    positions = t.add(node, "Reshape", indices, np.array([0] * t.rank(node, 1) + [1]))
    t.rewrite(node, "GatherND", rows, t.add(node, "Cast", positions, to=ir.DataType.INT64))
    node.attributes.add(ir.AttrInt64("batch_dims", 1))
    return Layout(0)


@rule("GatherElements", "Scatter", "ScatterElements")
def by_element(t: Tracker, node: ir.Node) -> Layout:
    return together(t, node, range(len(node.inputs)), attribute(node, "axis", 0))


@rule("GatherND")
def gather_nd(t: Tracker, node: ir.Node) -> Layout:
    leading = attribute(node, "batch_dims", 0)
    if not leading and t.batched(node) == [1]:
        return t.settle(node, 1, lambda axis: axis < t.rank(node, 1) - 1)
    positions = t.shape(required(node, 1))
    is_one_sample = t.size == 1 and t.batched(node) == [0] and t.layouts[required(node)] == Layout(0)
    depth = positions[-1] if len(positions) > 1 and positions[0] == 1 else None
    if is_one_sample and not leading and isinstance(depth, int) and depth > 1 and t.analysis.opset >= _BATCH_DIMS_OPSET:
        # `mask[batch_index, position]` again, where the first index can only be 0.
        rest = t.add(node, "Gather", required(node, 1), np.arange(1, depth), axis=-1)
        node.replace_input_with(1, t.spread(node, rest, 0, len(positions)))
        node.attributes.add(ir.AttrInt64("batch_dims", 1))
        return Layout(0)
    layout = t.settle(node, t.leader(node, [0, 1]), lambda axis: axis < leading)
    for index in (0, 1):
        t.align(node, index, layout)
    return layout


@rule("ScatterND")
def scatter_nd(t: Tracker, node: ir.Node) -> Layout:
    """The indices assume a batch of 1, so the batch moves to a new last axis, which ScatterND copies whole."""
    t.leader(node, [0, 2])
    for index in t.batched(node):
        own = t.layouts[value := required(node, index)]
        t.align(node, index, own if own.per_sample == 1 else t.places(value, t.shape(value))[0])
    data, sizes = required(node), t.shape(required(node))
    if t.size > 1 or 1 not in sizes:
        raise Unbatchable("writes to fixed places in the batch")
    layout = t.layouts.get(data, Layout(sizes.index(1), is_guess=True))

    def swapped(value: ir.Value, own: Layout, rank: int) -> ir.Value:
        if own.per_sample != 1:
            raise Unbatchable(MIXES)
        return t.add(node, "Transpose", value, perm=[*range(own.axis), rank, *range(own.axis + 1, rank), own.axis])

    def samples_last(value: ir.Value) -> ir.Value:
        rank = len(t.shape(value))
        wider = t.add(node, "Reshape", value, np.array([0] * rank + [1]))
        return swapped(wider, t.layouts[value], rank) if value in t.layouts else t.spread(node, wider, rank, rank + 1)

    operands = samples_last(data), required(node, 1), samples_last(required(node, 2))
    written = t.add(node, "ScatterND", *operands, **node.attributes)
    t.rewrite(node, "Reshape", swapped(written, layout, len(sizes)), np.zeros(len(sizes), np.int64))
    return layout
