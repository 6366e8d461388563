"""Removes a Gather that only reorders channels, as from BGR to RGB, by reordering the weights that read them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear, Weights
from bnfold.graph.nodes import BATCHNORM, RESHAPES, attribute, op, reads, required
from bnfold.graph.ops.layers import LAYERS
from bnfold.graph.ops.layouts import output_axis
from bnfold.graph.ops.maps import ARITHMETIC
from bnfold.graph.ops.pad import padding_of
from bnfold.graph.ops.quantized import quantizer_of
from bnfold.rewrite.edit import Edit, New, Pass


class Shuffle(NamedTuple):
    """What a tensor becomes without the Gather: the channels that `order` picks along a (negative) axis."""

    axis: int
    order: Array


class ReorderChannels(Pass):
    name = "folding the order of"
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
        (axis, order), rank = shuffle, len(self.analysis.shape(required(node, index)) or ())
        if op(node) in LAYERS and not (index or attribute(node, "transA") or quantizer_of(node)):
            if ((layer := self.model.layer(node)).axis, layer.groups) == (axis, 1):
                self._reorder_weights(edit, node, layer, order)
                return None
        elif op(node) == BATCHNORM and (norm := self.model.norm(node)).axis == axis:
            moved = norm.map.take(order, axis)
            edit.parameters[node] = replace(norm, map=moved, mean=norm.mean[order], variance=norm.variance[order])
            return shuffle
        elif found := self.model.map_of(node):
            if op(node) in ARITHMETIC and axis in found.map.sizes:
                edit.inputs[node, 1 - index] = self.analysis.recipe(required(node, 1 - index))().take(order, axis)
            return shuffle
        elif op(node) == "Transpose" and rank:
            return Shuffle(list(attribute(node, "perm") or range(rank)[::-1]).index(axis + rank) - rank, order)
        elif op(node) in RESHAPES and not index:
            return self._reshaped(node, shuffle)
        elif op(node) == "Cast" or (op(node) == "Pad" and not index and not self._pads(node, axis)):
            return shuffle
        raise Blocked(f"reaches {self.model.origins.describe(node)}, which needs its channels in order")

    def _reorder_weights(self, edit: Edit, node: ir.Node, layer: Linear, order: Array) -> None:
        if self.model.would_grow(node):  # runtimes compute this once, as they load the model
            edit.inputs[node, 1] = New("Gather", [node.inputs[1], order], {"axis": 1 - output_axis(node)})
            return
        weights = Weights(lambda: layer.weights.read()[:, :, order], layer.weights.shape)
        scale, shift = (np.resize(part, order.size)[order] for part in (layer.in_scale, layer.in_shift))
        edit.parameters[node] = replace(layer, weights=weights, in_scale=scale, in_shift=shift)

    def _reshaped(self, node: ir.Node, shuffle: Shuffle) -> Shuffle:
        """A map that labels each channel, in both orders, shows where a reshape puts its numbers."""
        old, new = self.analysis.shape(required(node)), self.analysis.shape(node.outputs[0])
        labels = along(shuffle.axis, np.arange(shuffle.order.size), shuffle.order)
        if old is None or new is None or len((labels := labels.reshaped(old, new)).sizes) != 1:
            raise Blocked("has its channels spread over several axes")
        plain, shuffled = (np.argsort(part.ravel(), stable=True) for part in (labels.scale, labels.shift))
        return Shuffle(min(labels.sizes), plain[np.argsort(shuffled)])

    def _pads(self, node: ir.Node, axis: int) -> bool:
        padding = padding_of(self.analysis, node)
        return bool(padding.before[axis] or padding.after[axis])
