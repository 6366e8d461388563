"""Which axis of each tensor holds its channels, and where each channel goes.

The rules by which a BatchNorm's scale crosses an operator say that: send a different scale down each channel, and see
where it arrives.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Affine, Array, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import attribute, has_other_results, op, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView
from bnfold.rewrite.propagate import across

_FIRST_LABEL = 2  # a scale of 1 marks a channel that came from elsewhere


class Link(NamedTuple):
    """The channels `taken` from a node's input become the channels `given` of its output."""

    source: ir.Value
    taken: Array
    target: ir.Value
    given: Array


def gated_result(node: ir.Node) -> ir.Value | None:
    """The result of `x * gate(x)`, if the node is a HardSwish or the Sigmoid of a SiLU."""
    if op(node) == "HardSwish":
        return node.outputs[0]
    product = sole_reader(node.outputs[0]) if op(node) == "Sigmoid" else None
    is_silu = product is not None and op(product) == "Mul" and required(node) in product.inputs
    return product.outputs[0] if product is not None and is_silu else None


class Channels:
    """The channels of the main graph's tensors. A tensor is `in` it if it is computed, float32, and of known width."""

    def __init__(self, view: ModelView, graph: ir.Graph) -> None:
        self._view = view
        self._axes: dict[ir.Value, int] = {}
        self.layers: dict[ir.Node, Linear] = {}  # those whose weights can absorb a per-channel scale on either side
        self.links: dict[ir.Node, list[Link]] = {}  # for each node that such a scale passes through
        layers = {node: layer for node in graph if (layer := self._read_layer(node))}
        for node, layer in layers.items():
            self._assign(required(node), layer.axis)
        for node in graph:
            if op(node) == "LayerNormalization":
                self._assign(node.outputs[0], -1)
        for value in graph.inputs:
            self._assign(value)
        for node in graph:
            if node in layers:
                self._note_layer(node, layers[node])
            else:
                with suppress(Blocked):
                    self.links[node] = self._trace(node)
            for value in node.outputs:
                self._assign(value, self._inherited_axis(node, value))
        self.norms = set(filter(self._is_layer_norm, graph))  # their weight can absorb a scale on their result

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._axes

    def axis(self, value: ir.Value) -> int:
        """The axis of the tensor's channels, counted from the end."""
        return self._axes[value]

    def count(self, value: ir.Value) -> int:
        count = (self._view.analysis.shape(value) or ())[self._axes[value]]
        assert isinstance(count, int)
        return count

    def are_alike(self, *values: ir.Value) -> bool:
        """Whether all have as many channels, on the same axis."""
        return all(value in self for value in values) and len({(self.axis(x), self.count(x)) for x in values}) == 1

    def _assign(self, value: ir.Value, axis: int | None = None) -> None:
        """Record a tensor's channel axis, unless it has one already. By default it is the axis after the batch."""
        analysis = self._view.analysis
        dtype, shape = analysis.info(value)
        is_data = dtype == ir.DataType.FLOAT and not analysis.is_constant(value) and not value.is_initializer()
        if is_data and shape and len(shape) > 1 and isinstance(count := shape[axis or 1], int) and count:
            self._axes.setdefault(value, axis or 1 - len(shape))

    def _inherited_axis(self, node: ir.Node, value: ir.Value) -> int | None:
        shape = self._view.analysis.shape
        # An elementwise result has its channels where an input of the same shape has them.
        alike = (source for source in node.inputs if source and source in self and shape(source) == shape(value))
        return next(map(self.axis, alike), None)

    def _read_layer(self, node: ir.Node) -> Linear | None:
        if has(node, Tag.LAYER) and not attribute(node, "transA"):
            with suppress(Blocked):
                return self._view.layer(node)
        return None

    def _is_layer_norm(self, node: ir.Node) -> bool:
        """Whether it is a LayerNormalization with a constant weight, and perhaps a bias, for each channel."""
        if op(node) != "LayerNormalization" or self._axes.get(node.outputs[0]) != -1 or has_other_results(node):
            return False
        parameters = [self._view.analysis.constant(value) for value in node.inputs[1:] if value]
        shape = (self.count(node.outputs[0]),)
        return self._view.is_editable(node) and all(each is not None and each.shape == shape for each in parameters)

    def _note_layer(self, node: ir.Node, layer: Linear) -> None:
        self._assign(node.outputs[0], layer.axis)
        if self._axes.get(required(node)) == self._axes.get(node.outputs[0]) == layer.axis:
            self.layers[node] = layer

    def _trace(self, node: ir.Node) -> list[Link]:
        links: list[Link] = []
        result = gated_result(node)
        for index in self._data_inputs(node):
            source = node.inputs[index]
            if source is None or source not in self:
                raise Blocked("has an input without channels")
            labels = along(self.axis(source), np.arange(self.count(source)) + _FIRST_LABEL)
            if result:  # in int8 the scale passes through x, and only the gate needs it undone
                return [self._link(source, result, labels)]
            arrived = across(self._view, node, {index: labels})
            links += (self._link(source, node.outputs[output], each) for output, each in arrived.items())
        if not links:
            raise Blocked("takes the scale in")
        return links

    def _data_inputs(self, node: ir.Node) -> range | list[int]:
        if has(node, Tag.SUM) or op(node) == "Concat":
            return range(len(node.inputs))
        if op(node) not in ("Mul", "Div"):
            return range(min(len(node.inputs), 1))
        # Of two factors, the scale passes through the larger. The other must be a gate, as in squeeze-and-excite.
        sizes = [sum(n != 1 for n in self._view.analysis.shape(required(node, index)) or ()) for index in (0, 1)]
        return [sizes.index(max(sizes))] if op(node) == "Mul" and sizes[0] != sizes[1] else []

    def _link(self, source: ir.Value, target: ir.Value, arrived: Affine) -> Link:
        self._assign(target, next(iter(arrived.sizes), self._inherited_axis_of_one(source, target)))
        if target not in self:
            raise Blocked("gives a tensor without channels")
        count = self.count(target)
        labels = np.broadcast_to(arrived.channels(self.axis(target), count)[0], count).astype(np.intp)
        given = np.flatnonzero(labels >= _FIRST_LABEL)
        if not given.size:
            raise Blocked("changes the scale")
        return Link(source, labels[given] - _FIRST_LABEL, target, given)

    def _inherited_axis_of_one(self, source: ir.Value, target: ir.Value) -> int | None:
        """With only one channel, the labels do not vary along any axis. So the axis is taken to stay as it was."""
        ranks = [len(self._view.analysis.shape(value) or ()) for value in (source, target)]
        return self.axis(source) if ranks[0] == ranks[1] else None
