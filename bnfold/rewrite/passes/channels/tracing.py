"""Finds a region, and follows its channels from the layers that produce them to those that read them."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.channels import ValueRange, decayed_filters, output_range, output_range_for
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import attribute, has_other_results, op, reads, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView
from bnfold.rewrite.passes.channels.crossings import CROSSINGS, KEEPING_CHANNELS
from bnfold.rewrite.passes.channels.region import Channels, Region
from bnfold.rewrite.policy.file_size import would_grow
from bnfold.rewrite.policy.runtimes import Width


def tensors_around(model: ModelView, start: ir.Value, whole_groups: bool) -> set[ir.Value]:
    """All that can be reached, in either direction, without passing through a layer that mixes channels."""
    found, waiting, crossed = {start}, [start], set()
    for value in waiting:
        for node in (value.producer(), *value.consumers()):
            if node is not None and node not in crossed and _keeps_channels_apart(model, node, whole_groups):
                crossed.add(node)
                data = node.inputs[:1] if op(node) in KEEPING_CHANNELS or has(node, Tag.LAYER) else node.inputs
                further = {v for v in (*data, *node.outputs) if v and not model.analysis.is_constant(v)} - found
                found |= further
                waiting += further
    return found


def _keeps_channels_apart(model: ModelView, node: ir.Node, whole_groups: bool) -> bool:
    if not has(node, Tag.LAYER):
        return op(node) in CROSSINGS and op(node) != "Shape"
    with suppress(Blocked):
        return _is_crossed(model.layer(node), whole_groups)
    return False


def _is_crossed(layer: Linear, whole_groups: bool) -> bool:
    return layer.groups > 1 and (whole_groups or layer.groups == layer.inputs)


def follow_channels(model: ModelView, tensors: set[ir.Value], nodes: set[ir.Node], whole_groups: bool) -> Region:
    """`nodes` are the producers and the readers of the tensors."""
    region = Region(model, whole_groups)
    for node in sorted(nodes, key=model.origins.__getitem__):
        followed = [region.tensors[value] for value in node.inputs if value in region.tensors and value]
        try:
            model.check_editable(node)
            if has(node, Tag.LAYER):
                _meet_layer(region, node, produces=node.outputs[0] in tensors)
            elif followed and op(node) not in CROSSINGS:
                raise Blocked("needs all its channels")
            elif followed:
                if has_other_results(node) and op(node) != "Split":
                    raise Blocked("gives a mask or indices too")
                region.tensors.update(zip(node.outputs, CROSSINGS[op(node)](region, node, followed[0]), strict=False))
        except Blocked:
            for channels in followed:
                region.pin(channels.numbers)
    outputs = (channels for value, channels in region.tensors.items() if value.is_graph_output())
    for channels in (*outputs, *region.size_users.values()):
        region.pin(channels.numbers)
    return region


def _meet_layer(region: Region, node: ir.Node, produces: bool) -> None:
    model, result = region.model, node.outputs[0]
    layer, precision = model.layer(node), model.precision(result)
    if would_grow(model.analysis, node):
        raise Blocked("has weights that are shared, or stored in low precision", Cause.NO_GAIN)
    x = region.tensors.get(required(node))
    if x and (x.axis != layer.axis or x.numbers.size != layer.inputs or attribute(node, "transA")):
        region.pin(x.numbers)
        x = None
    if _is_crossed(layer, region.whole_groups):
        if not x:
            return
        firsts = x.numbers.reshape(layer.groups, -1)[:, 0]
        region.tie(x.numbers, firsts.repeat(layer.inputs // layer.groups))
        numbers = firsts.repeat(layer.outputs // layer.groups)
        region.tensors[result] = Channels(layer.axis, numbers, output_range_for(layer, x.range).within(precision))
    else:
        if x:
            region.readers.append(node)
            region.widths += [Width(x.numbers, layer.groups)] * (layer.groups > 1)
        if produces and layer.outputs > 1:  # a single channel may be broadcast
            region.tensors[result] = Channels(layer.axis, region.fresh(layer.outputs), _produced(model, node))
            region.widths.append(Width(region.tensors[result].numbers, layer.groups))
    region.layers[node] = layer


def _produced(model: ModelView, node: ir.Node) -> ValueRange:
    layer, precision = model.layer(node), model.precision(node.outputs[0])
    found = output_range(layer, precision)
    with suppress(Blocked):
        readers = _layers_behind_rectifiers(model, node.outputs[0])
        if layer.groups == 1 and all((r.groups, r.axis, r.inputs) == (1, layer.axis, layer.outputs) for r in readers):
            decayed = decayed_filters(layer, readers, precision)
            return ValueRange(*(np.where(decayed, layer.bias, end) for end in found))
    return found


def _layers_behind_rectifiers(model: ModelView, start: ir.Value) -> list[Linear]:
    """The layers that consume a tensor through rectifiers and pools. Raises Blocked on any other consumer."""
    layers, waiting = [], [start]
    for value in waiting:
        for node, index in reads(value):
            if has(node, Tag.RECTIFIER, Tag.POOL) and len(node.inputs) == 1:
                waiting.append(node.outputs[0])
            elif has(node, Tag.LAYER) and not index and not attribute(node, "transA"):
                layers.append(model.layer(node))
            else:
                raise Blocked("may magnify small values")
    return layers
