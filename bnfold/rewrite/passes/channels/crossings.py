"""How channels and their value ranges propagate through each operator, and how to edit it when some are pruned."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.channels import ValueRange
from bnfold.graph.inference.evaluator import Kernel, Signature, find_kernel
from bnfold.graph.nodes import BATCHNORM, attribute, op, operand, required
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.ops.settings import sliced_axes
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.channels.region import Channels, Region
from bnfold.rewrite.passes.target_shapes import Entry, copies, place_in_target, target_of, with_size
from bnfold.rewrite.policy.runtimes import Width
from bnfold.rewrite.propagate import passes_shift, trace_channels

# Where Abs and the rectifiers, Gelu, Mish, Swish and HardSwish change between falling and rising.
_TURNING_POINTS = (0.0, -0.7518, -1.1924, -1.2785, -1.5)


def elementwise(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    analysis, precision = region.model.analysis, region.model.precision(required(node))
    if op(node) in ("Clip", "Div", "Pow") and not all(map(analysis.is_constant, filter(None, node.inputs[1:]))):
        raise Blocked("has a bound, a divisor or an exponent that is computed at run time")
    if op(node) == "Swish" and attribute(node, "alpha", 1.0) != 1:
        raise Blocked("turns at another point")
    dtype = ir.DataType.DOUBLE if precision.dtype == np.float64 else ir.DataType.FLOAT
    if not (kernel := find_kernel(analysis.opset, Signature.of(node), tuple(value and dtype for value in node.inputs))):
        raise Blocked("cannot be computed ahead of time")
    operands = [_operand(region, node, index, x) if value else None for index, value in enumerate(node.inputs)]
    if op(node) in ("Div", "Pow") and (first := operands[0]) and (second := operands[1]):
        if op(node) == "Pow" and second.radius.any():
            raise Blocked("has exponents that vary within a channel")
        if np.any(second.spans_zero if op(node) == "Div" else first.spans_zero & (second.low < 0)):
            raise Blocked("divides by numbers of both signs, so its result has no bound")
    return [x._replace(range=_result(kernel, operands, x.numbers.size).within(precision))]


def _operand(region: Region, node: ir.Node, index: int, x: Channels) -> ValueRange:
    if (constant := region.model.analysis.constant(value := required(node, index))) is None:
        if (other := region.channels(value, x.axis)) is None:
            return ValueRange.unbounded(1, region.model.precision(value))
        region.tie(x.numbers, other.numbers)
        return other.range
    if not constant.size:
        raise Blocked("has an empty operand")
    if constant.ndim < -x.axis or constant.shape[x.axis] == 1:
        return ValueRange(np.array(constant.min(), np.float64), np.array(constant.max(), np.float64))
    narrow_input(region, node, index, x.axis, x.numbers)
    rows = np.moveaxis(constant, x.axis, 0).reshape(x.numbers.size, -1).astype(np.float64)
    return ValueRange(rows.min(axis=1), rows.max(axis=1))


def _result(kernel: Kernel, operands: list[ValueRange | None], channels: int) -> ValueRange:
    """Run the operator on the ends of its operands' ranges, and on the turning points between them."""
    points = np.array([-np.inf, np.inf, *_TURNING_POINTS])[:, None]
    inputs = [each and (np.clip(points, *each) if each.radius.any() else each.low) for each in operands]
    inputs[0] = np.broadcast_to(np.asarray(inputs[0]), (len(points), channels))
    # Two operands are tried in every pairing. Where there are more, the result rises with each.
    if len(inputs) == 2 and inputs[1] is not None and inputs[1].ndim == 2:
        inputs[1] = inputs[1][:3, None]
    results = kernel(inputs)[0].reshape(-1, channels).astype(np.float64)
    return ValueRange(results.min(axis=0), results.max(axis=0))


def batchnorm(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    norm = region.model.norm(node)
    if norm.axis != x.axis:
        raise Blocked("has its channels on another axis")
    scale, shift = (np.broadcast_to(part, x.numbers.size) for part in norm.transform.channels(x.axis, x.numbers.size))

    def narrow(kept: Array, edit: Edit) -> None:
        if not (own := kept[x.numbers]).all():
            transform = along(x.axis, scale[own], shift[own])
            edit.parameters[node] = replace(norm, transform=transform, mean=norm.mean[own], variance=norm.variance[own])

    region.narrowings.append(narrow)
    ends = np.sort(scale * np.stack(x.range) + shift, axis=0)
    return [x._replace(range=ValueRange(*ends).within(region.model.precision(node.outputs[0])))]


def instance_norm(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    analysis = region.model.analysis
    scale, bias = map(analysis.constant, node.inputs[1:])
    if scale is None or bias is None or x.axis != 1 - len(analysis.shape(required(node)) or ()):
        raise Blocked("has its channels on another axis, or parameters that are not constant")
    if not scale.shape == bias.shape == x.numbers.shape:
        raise Blocked("has parameters of the wrong length")
    for index in (1, 2):
        narrow_input(region, node, index, -1, x.numbers)
    radius = 2 * x.range.radius / np.sqrt(attribute(node, "epsilon", 1e-5)) * np.abs(scale)
    return [x._replace(range=ValueRange.around(bias, radius).within(region.model.precision(node.outputs[0])))]


def narrow_input(region: Region, node: ir.Node, index: int, axis: int, numbers: Array) -> None:
    """A constant with one entry for each channel loses those of the channels that go."""
    read = region.model.analysis.recipe(required(node, index))

    def narrow(kept: Array, edit: Edit) -> None:
        if not kept[numbers].all():
            narrower = read().compress(kept[numbers], axis)
            edit.inputs[node, index] = narrower.astype(np.float64) if narrower.dtype.kind == "f" else narrower

    region.narrowings.append(narrow)


def moved(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    model, data = region.model, required(node)
    if region.tensors.get(data) is not x or any(value in region.tensors for value in node.inputs[1:]):
        raise Blocked("uses the tensor for something other than its data")
    traced = trace_channels(model, node, x.axis, x.numbers.size).values()
    parts, results = [part for _, part in traced], [x.take(part, axis) for axis, part in traced]
    if len(results) < len(node.outputs) and op(node) == "Split":
        raise Blocked("has an empty part")
    if not passes_shift(model, node, x.axis, x.numbers.size):
        results = [y._replace(range=y.range.with_zero()) for y in results]
    if attribute(node, "mode") == "cubic":  # it overshoots, by as much as its coefficient says
        overshoot = (2 + abs(attribute(node, "cubic_coeff_a", -0.75))) ** len(model.analysis.shape(data) or ())
        wider = ValueRange.around(results[0].range.center, results[0].range.radius * overshoot)
        results = [results[0]._replace(range=wider.within(model.precision(node.outputs[0])))]
    if has(node, Tag.CAST):
        results = [results[0]._replace(range=results[0].range.rounded(model.precision(node.outputs[0])))]
    if op(node) in ("Slice", "Split") and x.axis in sliced_axes(model.analysis, node):
        if not np.array_equal(parts[0], np.arange(x.numbers.size)):
            region.widths += (Width(y.numbers) for y in results)
        (_slice if op(node) == "Slice" else _split)(region, node, x, parts)
    if op(node) == "Reshape" and not attribute(node, "allowzero"):
        _check_copied_sizes(region, node, x, results[0])
    _tell_size(region, node, results[0])
    return results


def _check_copied_sizes(region: Region, node: ir.Node, x: Channels, y: Channels) -> None:
    """A 0 in a Reshape's target copies the input's size at that index, so it must not pair channels with other axes."""
    analysis = region.model.analysis
    if (target := analysis.sizes(operand(node, 1))) is not None:
        places = {x.axis + len(analysis.shape(required(node)) or ()), y.axis + len(target)}
        if len(places) == 2 and any(target[place] == 0 for place in places if 0 <= place < len(target)):
            raise Blocked("takes the length of another axis from the channels, or the reverse")


def _split(region: Region, node: ir.Node, x: Channels, parts: list[Array]) -> None:
    def narrow(kept: Array, edit: Edit) -> None:
        if kept[x.numbers].all():
            return
        sizes = np.array([kept[x.numbers[part]].sum() for part in parts], np.int64)
        if region.model.analysis.opset < 13:
            edit.attributes[node] = {"split": sizes.tolist()}
        else:
            edit.inputs[node, 1], edit.attributes[node] = sizes, {"num_outputs": None}

    region.narrowings.append(narrow)


def _slice(region: Region, node: ir.Node, x: Channels, parts: list[Array]) -> None:
    (part,) = parts
    if sliced_axes(region.model.analysis, node) != {x.axis} or (np.diff(part) != 1).any() or len(node.inputs) < 3:
        raise Blocked("takes more than a run of channels")
    dtype = region.model.analysis.info(required(node, 1)).dtype.numpy()

    def narrow(kept: Array, edit: Edit) -> None:
        if not (own := kept[x.numbers]).all():
            edit.inputs[node, 1], edit.inputs[node, 2] = (
                np.array([own[:end].sum()], dtype) for end in (part[0], part[-1] + 1)
            )

    region.narrowings.append(narrow)


def _tell_size(region: Region, node: ir.Node, y: Channels) -> None:
    """Update the channel count in a Reshape's or Resize's target, which is a constant or comes from a Shape."""
    analysis = region.model.analysis
    if not (target := target_of(analysis, node)):
        return
    index, value = target
    if (place := place_in_target(node, y.axis, len(analysis.shape(node.outputs[0]) or ()))) is None:
        return
    if (counted := region.size_users.get((node, Entry(value, place)))) and counted.numbers.size == y.numbers.size:
        region.tie(region.size_users.pop((node, Entry(value, place))).numbers, y.numbers)
    elif with_size(analysis, value, place, 1) is not value:

        def narrow(kept: Array, edit: Edit) -> None:
            if not (own := kept[y.numbers]).all():
                edit.inputs[node, index] = with_size(analysis, value, place, int(own.sum()))

        region.narrowings.append(narrow)


def shape(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    """A Shape exposes the channel count. Pruning is allowed only if it feeds just Reshape or Resize targets."""
    analysis = region.model.analysis
    axes = range(-len(analysis.shape(required(node)) or ()), 0)[attribute(node, "start") : attribute(node, "end")]
    for entry, users in copies(analysis, Entry(node.outputs[0], axes.index(x.axis))) if x.axis in axes else ():
        region.sizes[entry] = x
        region.size_users.update({(user, entry): x for user in users})
        if entry.value.is_graph_output():
            raise Blocked("gives the number of channels to the caller")
    return []


def concat(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    analysis = region.model.analysis
    parts = [region.channels(value, x.axis) for value in node.inputs if value]
    unknown = Channels(x.axis, np.zeros(1, int), ValueRange.unbounded(1, region.model.precision(node.outputs[0])))
    numbers = [(part or unknown).numbers for part in parts]
    lows, highs = zip(*((part or unknown).range for part in parts), strict=True)
    if not (rank := len(analysis.shape(node.outputs[0]) or ())):
        raise Blocked("works on a tensor of unknown rank", Cause.DYNAMIC)
    if attribute(node, "axis") % rank - rank == x.axis:
        return [Channels(x.axis, np.concatenate(numbers), ValueRange(np.concatenate(lows), np.concatenate(highs)))]
    for first, second in pairwise(numbers):
        region.tie(first, second)
    return [x._replace(range=ValueRange(np.min(lows, axis=0), np.max(highs, axis=0)))]


# These do not mix the channels of their first input, and can be adapted to another channel count.
KEEPING_CHANNELS = tagged(Tag.LAYOUT, Tag.POOL, Tag.RESIZE, Tag.REDUCTION) - {"ReduceSum"}
KEEPING_CHANNELS |= {"Dropout", "Pad", "Slice", "Split"}

# Each gets the channels of one of the node's inputs, and gives those of its outputs or raises Blocked.
CROSSINGS: dict[str, Callable[[Region, ir.Node, Channels], list[Channels]]] = {
    **dict.fromkeys(tagged(Tag.MONOTONIC), elementwise),
    **dict.fromkeys(KEEPING_CHANNELS, moved),
    BATCHNORM: batchnorm,
    "InstanceNormalization": instance_norm,
    "Concat": concat,
    "Shape": shape,
}
