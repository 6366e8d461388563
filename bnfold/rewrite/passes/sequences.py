"""Convolutions over a sequence move to the layout in which runtimes are fastest, with the sequence along the width.

Conv ─> Relu ─> Conv on [N, C, T]           becomes        Unsqueeze ─> the same on [N, C, 1, T] ─> Squeeze
Conv ─> Relu ─> Conv on [N, C, T, 1]        becomes        Transpose ─> the same on [N, C, 1, T] ─> Transpose

Both layouts hold the same numbers in the same order, so each node needs only its settings and constants rearranged.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.dims import Shape, fixed
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.window import Taps, Window
from bnfold.graph.cost import NOMINAL_SIZE
from bnfold.graph.nodes import BATCHNORM, attribute, op, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.low_precision import LowPrecision
from bnfold.graph.ops.settings import padding_of
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.base import Pass
from bnfold.rewrite.policy.file_size import would_grow
from bnfold.rewrite.policy.runtimes import gain_along_width, relayout_cost


class SequenceAlongWidth(Pass):
    name = "sequence-layout"
    op_types = frozenset({"Conv"})

    @cached_property
    def _tried(self) -> set[ir.Node]:
        return set()

    def plan(self, node: ir.Node) -> Edit | None:
        region = self._region(node)
        inside = {member.outputs[0] for member in region}
        entering = {value: None for member in region for value in self._data(member) if value not in inside}
        leaving = [
            result
            for result in (member.outputs[0] for member in region)
            if result.is_graph_output() or not region.keys() >= set(result.consumers())
        ]
        gain = sum(
            self._gain(conv, twin.parameters) for conv, twin in region.items() if isinstance(twin.parameters, Linear)
        )
        if gain <= sum(relayout_cost(self._size(value)) for value in (*entering, *leaving)):
            return None
        rows: dict[ir.Value, Operand] = {value: self._turned(value, value, "Unsqueeze") for value in entering}
        for member, twin in region.items():
            inputs = [rows.get(x, x) if isinstance(x, ir.Value) else x for x in twin.inputs]
            rows[member.outputs[0]] = replace(twin, inputs=inputs)
        return Edit(replacements={value: self._turned(rows[value], value, "Squeeze") for value in leaving})

    def _region(self, start: ir.Node) -> dict[ir.Node, New]:
        """The connected nodes that can change layout with `start`, in graph order, each with its replacement."""
        region, waiting = {}, [start]
        for node in waiting:
            if node in self._tried or node.graph is not start.graph:
                continue
            self._tried.add(node)
            with suppress(Blocked):
                region[node] = self._twin(node)
                waiting += filter(None, (value.producer() for value in self._data(node)))
                waiting += (reader for value in (*self._data(node), node.outputs[0]) for reader in value.consumers())
        return {node: region[node] for node in sorted(region, key=self.model.origins.__getitem__)}

    def _data(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs if value and not self.analysis.is_constant(value)]

    def _shape(self, value: ir.Value) -> Shape:
        return self.analysis.shape(value) or ()

    def _is_sequence(self, value: ir.Value, rank: int) -> bool:
        """Only float32 has the kernels that make the new layout faster."""
        shape, is_float = self._shape(value), self.analysis.info(value).dtype == ir.DataType.FLOAT
        return is_float and len(shape) == rank and (rank == 3 or shape[3:] == (1,))

    def _twin(self, node: ir.Node) -> New:
        """The node's equivalent in the new layout, still wired to the old inputs. Raises Blocked if there is none."""
        self.model.check_editable(node)
        data, rank = self._data(node), len(self._shape(node.outputs[0])) if len(node.outputs) == 1 else 0
        if not data or not all(self._is_sequence(value, rank) for value in (*data, *node.outputs)):
            raise Blocked("does not work on a sequence")
        if has(node, Tag.ELEMENTWISE):
            inputs = [x if x is None or x in data else self._constant(x, rank) for x in node.inputs]
            return New(node.op_type, inputs, like=node)
        if op(node) == "Concat" and attribute(node, "axis") % rank == 1 and len(data) == len(node.inputs):
            return New("Concat", data, {"axis": 1}, like=node)
        if data != [node.inputs[0]]:
            raise Blocked("has settings that are computed at run time")
        if op(node) == "Conv":
            return New.copy(node, data[0], self._layer(node))
        if op(node) == "Pad":
            return self._pad(node)
        if has(node, Tag.POOL):
            return self._pool(node)
        if op(node) == BATCHNORM and attribute(node, "spatial", 1):
            return New.copy(node, data[0])
        raise Blocked("depends on its layout")

    def _constant(self, value: ir.Value, rank: int) -> Operand:
        if (shape := fixed(self.analysis.shape(value))) is None:
            raise Blocked("has a constant whose size is not known")
        if math.prod(shape) == 1:
            return value
        batch, channels, length = ((1,) * (rank - len(shape)) + shape)[:3]
        target = [channels, 1, length] if batch == 1 else [batch, channels, 1, length]
        return New("Reshape", [value, np.array(target, np.int64)])

    def _layer(self, conv: ir.Node) -> Linear:
        layer = self.model.layer(conv)
        along, *across = layer.window.axes
        if isinstance(layer.weights, LowPrecision) or would_grow(self.analysis, conv):
            raise Blocked("would need a copy of its weights")
        if not layer.window.is_explicit or any(taps.before or taps.after for taps in across):
            raise Blocked("has padding that would not move with it")
        shape = (*layer.weights.shape[:3], 1, along.number)
        weights = Weights(lambda: layer.weights.read().reshape(shape), shape)
        return replace(layer, weights=weights, window=Window((Taps(), along)))

    def _pad(self, node: ir.Node) -> New:
        before, after, _ = padding_of(self.analysis, node)
        if any(before[3:] + after[3:]):
            raise Blocked("pads the width")
        pads = [*before[:2], 0, before[2], *after[:2], 0, after[2]]
        if "pads" in node.attributes:
            return New("Pad", node.inputs, {"pads": pads}, like=node)
        return New("Pad", [node.inputs[0], np.array(pads, np.int64), *node.inputs[2:3]], like=node)

    def _pool(self, node: ir.Node) -> New:
        settings = {}
        for name in ("kernel_shape", "strides", "dilations"):
            if values := attribute(node, name):
                settings[name] = [1, values[0]]
        if pads := attribute(node, "pads"):
            settings["pads"] = [0, pads[0], 0, pads[len(pads) // 2]]
        if math.prod(attribute(node, "kernel_shape", ())[1:]) > 1:
            raise Blocked("pools across the width")
        return New(node.op_type, node.inputs, settings, like=node)

    def _turned(self, source: Operand, value: ir.Value, op_type: str) -> New:
        """Convert to or from the new layout: by `op_type` (Unsqueeze or Squeeze) at rank 3, by Transpose at rank 4."""
        if len(self._shape(value)) == 4:
            return New("Transpose", [source], {"perm": [0, 1, 3, 2]})
        if self.analysis.opset < 13:
            return New(op_type, [source], {"axes": [2]})
        return New(op_type, [source, np.array([2], np.int64)])

    def _gain(self, conv: ir.Node, as_row: Linear) -> float:
        gain = gain_along_width(self.model.layer(conv), self._shape(required(conv))[2:], as_row)
        return gain * self._size(conv.outputs[0]) / as_row.outputs

    def _size(self, value: ir.Value) -> int:
        """The elements in one sample. A dynamic dimension counts as NOMINAL_SIZE."""
        return math.prod(dim if isinstance(dim, int) else NOMINAL_SIZE for dim in self._shape(value)[1:])
