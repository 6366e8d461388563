"""Tracks the batch axis of each tensor, and inserts the nodes that a dynamic batch size needs.

A tensor either holds one part for each sample, and then has a `Layout`, or is shared by all samples and stays as it
is. Shapes and constants are always those of the original graph, with its fixed batch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, Shape, fixed, product, ratio
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.inserter import Inserter
from bnfold.graph.nodes import required

MIXES = "works across the batch axis, so samples would mix"
_EXPAND_OPSET = 8

AxisTest = Callable[[int], bool]


class Unbatchable(Exception):
    """Why a node cannot take another number of samples, in words that follow its name."""


@dataclass(frozen=True)
class Layout:
    """The samples lie along `axis`, whose length is `outer * samples * inner`, as a Reshape may have merged axes."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1
    # A Reshape to [1, 1, 64] does not say which 1 is the batch, so a later node may decide otherwise.
    is_guess: bool = field(default=False, compare=False)

    @property
    def per_sample(self) -> Dim:
        return self.outer * self.inner

    def on(self, axis: int) -> "Layout":
        return replace(self, axis=axis)


class Tracker(Inserter):
    """`axes` gives the batch axis of each input that has one, and `size` its length in the original."""

    def __init__(self, model: ir.Model, axes: Mapping[ir.Value, int], size: int) -> None:
        super().__init__(model, "batch")
        self.analysis, self.size = Analysis(model), size
        self.layouts = {value: Layout(axis) for value, axis in axes.items()}

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.analysis.shape(value)) is None:
            raise Unbatchable("works on a tensor of unknown rank")
        return shape

    def rank(self, node: ir.Node, index: int = 0) -> int:
        return len(self.shape(required(node, index)))

    def batched(self, node: ir.Node) -> list[int]:
        """The indices of the inputs that hold samples."""
        return [index for index, value in enumerate(node.inputs) if value in self.layouts]

    def leader(self, node: ir.Node, operands: Iterable[int]) -> int:
        """The input whose layout the other operands must follow. Inputs besides `operands` must be shared."""
        batched = self.batched(node)
        if not set(batched) <= set(operands):
            raise Unbatchable("takes its weights or settings from the samples")
        return min(batched, key=lambda index: self.layouts[required(node, index)].is_guess)

    def settle(self, node: ir.Node, index: int, allows: AxisTest) -> Layout:
        """An input's layout, on an axis that `allows` accepts. A guessed batch axis may be moved to get one."""
        value = required(node, index)
        layout = self.layouts[value]
        if allows(layout.axis):
            return layout
        for other in self.places(value, self.shape(value)) if layout.is_guess else ():
            if allows(other.axis):
                self.align(node, index, other)
                return other
        raise Unbatchable(MIXES)

    def data(self, node: ir.Node, avoiding: Iterable[int] = ()) -> Layout:
        """The layout of the first input, which must be the only batched one, on an axis not in `avoiding`."""
        self.leader(node, [0])
        rank = self.rank(node)
        avoided = {axis % rank for axis in avoiding}
        return self.settle(node, 0, lambda axis: axis not in avoided)

    def align(self, node: ir.Node, index: int, layout: Layout, broadcasts: bool = False) -> None:
        """Give an input this layout. If the node `broadcasts`, a shared input may have a length of 1 there instead."""
        value = required(node, index)
        if value not in self.layouts:
            if not (broadcasts and (layout.axis < 0 or self.shape(value)[layout.axis] == 1)):
                node.replace_input_with(index, self._repeated(node, value, layout, broadcasts))
        elif self.layouts[value] != layout:
            if layout not in self._places(value, self.shape(value)):
                raise Unbatchable(MIXES)
            pieces = [self.piece(node, value, axis) for axis in range(len(self.shape(value)))]
            pieces[layout.axis] = np.array([-1])
            moved = self.add(node, "Reshape", value, self.joined(node, pieces))
            self.analysis.inherit(moved, value)
            self.layouts[moved] = layout
            node.replace_input_with(index, moved)

    def places(self, source: ir.Value, shape: Shape) -> list[Layout]:
        """The possible layouts of `source` after a reshape to `shape`.

        An axis of their own is preferred. There is more than one choice only where the batch is 1.
        """
        found = list(self._places(source, shape))
        own_axes = [layout for layout in found if layout.per_sample == 1]
        return own_axes or found[::-1]

    def _places(self, source: ir.Value, shape: Shape) -> Iterator[Layout]:
        old = self.layouts[source]
        before = product(self.shape(source)[: old.axis]) * old.outer
        for axis, length in enumerate(shape):
            outer = ratio(before, product(shape[:axis]))
            if outer is not None and (inner := ratio(length, outer * self.size)) is not None:
                yield Layout(axis, outer, inner)

    def _repeated(self, node: ir.Node, value: ir.Value, layout: Layout, broadcasts: bool) -> ir.Value:
        """A shared tensor, such as a class token or an initial state, with a copy for each sample."""
        shape, lengths = self.shape(value), fixed([layout.outer, self.size, layout.inner])
        if layout.axis < 0 or lengths is None or shape[layout.axis] != product(lengths):
            raise Unbatchable("combines the batch axis with an axis of another length, so samples would mix")
        positions = np.arange(np.prod(lengths)).reshape(lengths)
        source = value
        if self.size > 1:
            source = self.stored(self._one_copy(value, layout.axis, positions))
            positions = np.arange(positions[:, 0].size).reshape(lengths[0], 1, lengths[2])
        if layout.per_sample == 1 and broadcasts:
            return source
        if layout.per_sample == 1:
            result = self.spread(node, source, layout.axis, len(shape))
        else:
            indices = self.add(node, "Reshape", self.spread(node, self.stored(positions), 1, 3), np.array([-1]))
            result = self.add(node, "Gather", source, indices, axis=layout.axis)
        self.analysis.inherit(result, value)
        return result

    def _one_copy(self, value: ir.Value, axis: int, positions: Array) -> Array:
        if (array := self.analysis.constant(value)) is None:
            raise Unbatchable(f"needs a tensor that was computed for exactly {self.size} samples")
        first, *others = (array.take(positions[:, sample].ravel(), axis) for sample in range(self.size))
        if not all(np.array_equal(first, other) for other in others):
            raise Unbatchable("has a constant that differs for each place in the batch")
        return first

    def spread(self, node: ir.Node, value: ir.Value, axis: int, rank: int) -> ir.Value:
        """A tensor with an axis of length 1 repeated for each sample."""
        repeats = self.joined(node, [self.count if each == axis else np.array([1]) for each in range(rank)])
        return self.add(node, "Expand" if self.analysis.opset >= _EXPAND_OPSET else "Tile", value, repeats)

    @cached_property
    def count(self) -> ir.Value:
        """The batch size at run time, as a tensor of shape [1]."""
        (value, layout), *_ = self.layouts.items()
        return self.length(self.model.graph[0], value, layout.axis)

    def length(self, node: ir.Node, value: ir.Value, axis: int) -> ir.Value:
        """The length of an axis at run time, as a tensor of shape [1]."""
        return self.add(node, "Gather", self.add(node, "Shape", value), np.array([axis]))

    def original_sizes(self, node: ir.Node, value: ir.Value, axes: Iterable[int]) -> ir.Value:
        return self.joined(node, [self.piece(node, value, axis) for axis in axes])

    def piece(self, node: ir.Node, value: ir.Value, axis: int) -> ir.Value | Array:
        """The length that an axis has in the original graph, as a tensor of shape [1]."""
        if isinstance(size := self.shape(value)[axis], int):
            return np.array([size])
        length = self.length(node, value, axis)
        if axis != self.layouts[value].axis:
            return length
        return self.add(node, "Div", self.add(node, "Mul", length, np.array([self.size])), self.count)

    def with_entry(self, node: ir.Node, index: int, place: int, entry: ir.Value | Array) -> None:
        """Replace one number of an input that lists sizes."""
        vector = required(node, index)
        if not (length := fixed(self.shape(vector))):
            raise Unbatchable("has sizes that are computed at run time")
        known = self.analysis.constant(vector)
        pieces = [
            self.add(node, "Gather", vector, np.array([each])) if known is None else known[each : each + 1]
            for each in range(length[0])
            if each != place
        ]
        node.replace_input_with(index, self.joined(node, [*pieces[:place], entry, *pieces[place:]]))

    def joined(self, node: ir.Node, pieces: list[ir.Value | Array]) -> ir.Value:
        arrays = [piece for piece in pieces if not isinstance(piece, ir.Value)]
        if len(arrays) == len(pieces):
            return self.stored(np.concatenate(arrays) if arrays else np.zeros(0, np.int64))
        return self.add(node, "Concat", *pieces, axis=0)

    def copied_to_output(self, value: ir.Value) -> ir.Node:
        """Put an Identity between a tensor and the graph output of its name, which will hold samples."""
        output = ir.Value(name=value.name, type=value.type, shape=value.shape)
        value.name = self.names.fresh(f"{value.name}_shared")
        self.model.graph.append(node := ir.node("Identity", [value], outputs=[output], name=""))
        self.model.graph.outputs[self.model.graph.outputs.index(value)] = output
        self.layouts[output] = Layout(0)
        return node

    def rewrite(self, node: ir.Node, op_type: str, *inputs: ir.Value | Array) -> None:
        """Change a node's operator and inputs in place, and clear its attributes."""
        node.op_type = op_type
        node.attributes.clear()
        node.resize_inputs(len(inputs))
        for index, operand in enumerate(inputs):
            node.replace_input_with(index, self.stored(operand))
