"""How channels pass operators that move them, or pool within them."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.channels import ValueRange
from bnfold.graph.nodes import attribute, op, required
from bnfold.graph.ops.settings import sliced_axes
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.channels.region import Channels, Region
from bnfold.rewrite.passes.target_shapes import Entry, copies, place_in_target, target_of, with_size
from bnfold.rewrite.policy.runtimes import Width
from bnfold.rewrite.propagate import passes_shift, trace_channels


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
    if op(node) in ("Slice", "Split") and not np.array_equal(parts[0], np.arange(x.numbers.size)):
        region.widths += (Width(y.numbers) for y in results)
        (_slice if op(node) == "Slice" else _split)(region, node, x, parts)
    elif op(node) == "Slice" and x.axis in sliced_axes(model.analysis, node):
        _slice(region, node, x, parts)
    _tell_size(region, node, results[0])
    return results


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
    """A Reshape or a Resize may be told the number of channels, by a constant or by the Shape of some tensor."""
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
    """A Shape reads the number of channels. They can go only if it ends up in the target of a Reshape or a Resize."""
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
