"""Removes a Gather that only reorders channels, as from BGR to RGB, by reordering the weights that read them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear, Weights
from bnfold.graph.inference.shapes import output_axis
from bnfold.graph.nodes import BATCHNORM, attribute, op, reads, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.low_precision import quantizer_of
from bnfold.graph.ops.settings import padding_of
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.base import Pass
from bnfold.rewrite.policy.file_size import would_grow
from bnfold.rewrite.propagate import trace_channels


class Shuffle(NamedTuple):
    """What a tensor becomes without the Gather: the channels that `order` picks along a (negative) axis."""

    axis: int
    order: Array


class FoldChannelOrder(Pass):
    name = "channel-order"
    op_types = frozenset({"Gather"})

    def plan(self, node: ir.Node) -> Edit | None:
        shape, indices = self.analysis.shape(required(node)), required(node, 1)
        if not shape or self.analysis.is_constant(required(node)):
            return None
        axis = attribute(node, "axis", 0) % len(shape) - len(shape)
        order = self.analysis.constant(indices) if self.analysis.shape(indices) == (shape[axis],) else None
        if order is None or order.size < 2 or (np.sort(order) != np.arange(order.size)).any():
            return None
        edit = Edit(replacements={node.outputs[0]: required(node)}, counts={"constants_folded": 1})
        waiting = [(node.outputs[0], Shuffle(axis, np.argsort(order)))]
        for value, shuffle in waiting:
            if value.is_graph_output():
                raise Blocked(f"gives '{value.name}', an output of its graph", Cause.INTERFACE)
            if self.options.adjacent_only and value is not node.outputs[0]:
                raise Blocked("would give other values, which --adjacent-only rules out", Cause.OPTION)
            edit.changed[value] = None
            for reader, index in reads(value):
                if passed_on := self._adapt(edit, reader, index, shuffle):
                    waiting.append((reader.outputs[0], passed_on))
        return edit

    def _adapt(self, edit: Edit, node: ir.Node, index: int, shuffle: Shuffle) -> Shuffle | None:
        """Make a node take shuffled channels. Returns the shuffle of its result, if it has one."""
        self.model.check_editable(node)
        axis, order = shuffle
        if has(node, Tag.LAYER) and not (index or attribute(node, "transA") or quantizer_of(node)):
            if ((layer := self.model.layer(node)).axis, layer.groups) == (axis, 1):
                self._reorder_weights(edit, node, layer, order)
                return None
        elif op(node) == BATCHNORM and (norm := self.model.norm(node)).axis == axis:
            moved = norm.transform.take(order, axis)
            edit.parameters[node] = replace(norm, transform=moved, mean=norm.mean[order], variance=norm.variance[order])
            return shuffle
        elif found := self.model.affine_of(node):
            if has(node, Tag.ARITHMETIC) and axis in found.transform.sizes:
                edit.inputs[node, 1 - index] = self.analysis.recipe(required(node, 1 - index))().take(order, axis)
            return shuffle
        elif op(node) == "Cast":
            return shuffle
        elif op(node) == "Pad" and not index:
            padding = padding_of(self.analysis, node)
            if not (padding.before[axis] or padding.after[axis]):
                return shuffle
        elif has(node, Tag.LAYOUT) and not index:
            return self._moved(node, shuffle)
        raise Blocked(f"reaches {self.model.origins.describe(node)}, which needs its channels in order")

    def _reorder_weights(self, edit: Edit, node: ir.Node, layer: Linear, order: Array) -> None:
        if would_grow(self.analysis, node):  # runtimes compute this once, as they load the model
            edit.inputs[node, 1] = New("Gather", [node.inputs[1], order], {"axis": 1 - output_axis(node)})
            return
        weights = Weights(lambda: layer.weights.read()[:, :, order], layer.weights.shape)
        scale, shift = (np.resize(part, order.size)[order] for part in (layer.in_scale, layer.in_shift))
        edit.parameters[node] = replace(layer, weights=weights, in_scale=scale, in_shift=shift)

    def _moved(self, node: ir.Node, shuffle: Shuffle) -> Shuffle:
        """A reshape may give each channel several positions, which then move together."""
        axis, channels = trace_channels(self.model, node, shuffle.axis, shuffle.order.size)[0]
        plain, shuffled = (np.argsort(each, stable=True) for each in (channels, shuffle.order[channels]))
        return Shuffle(axis, plain[np.argsort(shuffled)])
