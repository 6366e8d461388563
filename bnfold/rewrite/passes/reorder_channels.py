"""Removes a Gather that only reorders channels, as from BGR to RGB, by reordering the weights that read them."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Weights
from bnfold.graph.nodes import BATCHNORM, attribute, op, reads, required
from bnfold.graph.ops.layers import LAYERS
from bnfold.graph.ops.maps import ARITHMETIC
from bnfold.graph.ops.pad import padding_of
from bnfold.rewrite.edit import Edit, Pass


class ReorderChannels(Pass):
    name = "folding the order of"
    op_types = frozenset({"Gather"})

    def plan(self, node: ir.Node) -> Edit | None:
        shape, order = self.analysis.shape(required(node)), self.analysis.constant(required(node, 1))
        if not shape or order is None or self.analysis.is_constant(required(node)):
            return None
        axis = attribute(node, "axis", 0) % len(shape) - len(shape)
        if order.shape != (shape[axis],) or sorted(order) != list(range(order.size)):
            return None
        edit = Edit(replacements={node.outputs[0]: required(node)}, counts={"constants_folded": 1})
        waiting = [(node.outputs[0], axis)]
        for value, axis in waiting:
            if value.is_graph_output():
                raise Blocked(f"gives '{value.name}', an output of its graph", Cause.INTERFACE)
            if self.options.adjacent_only and value is not node.outputs[0]:
                raise Blocked("would give other values, which --adjacent-only rules out", Cause.OPTION)
            edit.changed[value] = None
            for reader, index in reads(value):
                if (next_axis := self._adapt(edit, reader, index, axis, np.argsort(order))) is not None:
                    waiting.append((reader.outputs[0], next_axis))
        return edit

    def _adapt(self, edit: Edit, node: ir.Node, index: int, axis: int, order: Array) -> int | None:
        """Make a node take its channels in another order. If it passes them on in that order, say along which axis."""
        self.model.check_editable(node)
        rank = len(self.analysis.shape(required(node, index)) or ())
        if op(node) in LAYERS and not (index or attribute(node, "transA") or self.model.would_grow(node)):
            layer = self.model.layer(node)
            if (layer.axis, layer.groups) == (axis, 1):
                weights = Weights(lambda: layer.weights.read()[:, :, order], layer.weights.shape)
                scale, shift = (np.resize(part, order.size)[order] for part in (layer.in_scale, layer.in_shift))
                edit.parameters[node] = replace(layer, weights=weights, in_scale=scale, in_shift=shift)
                return None
        elif op(node) == BATCHNORM and (norm := self.model.norm(node)).axis == axis:
            moved = norm.map.take(order, axis, rank)
            edit.parameters[node] = replace(norm, map=moved, mean=norm.mean[order], variance=norm.variance[order])
            return axis
        elif found := self.model.map_of(node):
            if op(node) in ARITHMETIC and axis in found.map.sizes:
                edit.inputs[node, 1 - index] = self.analysis.recipe(required(node, 1 - index))().take(order, axis)
            return axis
        elif op(node) == "Transpose" and rank:
            return list(attribute(node, "perm") or range(rank)[::-1]).index(axis + rank) - rank
        elif op(node) == "Cast" or (op(node) == "Pad" and not index and not self._pads(node, axis)):
            return axis
        raise Blocked(f"reaches {self.model.origins.describe(node)}, which needs its channels in order")

    def _pads(self, node: ir.Node, axis: int) -> bool:
        padding = padding_of(self.analysis, node)
        return bool(padding.before[axis] or padding.after[axis])
