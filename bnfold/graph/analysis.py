"""What is known about every tensor without running the model: its type, its shape and perhaps its value."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate

import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Shape, fixed
from bnfold.graph.inference.constants import Constants
from bnfold.graph.inference.shapes import Invalid, demanded, infer
from bnfold.graph.nodes import BATCHNORM, attribute, op, operand, results, roots, subgraphs
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.shapes import Info, common, declared, rank_only, with_symbols_of
from bnfold.graph.storage import info_of, stored_tensors

_UNKNOWN = Info()
_SIZED_BY_FLOATS = tagged(Tag.RESIZE) | {"Range"}


class Analysis:
    """One pass in graph order. `assumed` gives other shapes to some inputs, and `taken` a branch to some Ifs."""

    def __init__(
        self, model: ir.Model, assumed: Mapping[ir.Value, Shape] = {}, taken: Mapping[ir.Node, ir.Graph] = {}
    ) -> None:
        imports = [root.opset_imports for root in roots(model)]
        self.opset = next((i[domain] for i in imports for domain in ("", "ai.onnx") if domain in i), 0)
        self.invalid: dict[ir.Node, str] = {}
        self.has_external_data = False
        self._info: dict[ir.Value, Info] = {}
        self._constants = Constants(self.opset, self._info)
        self._concat_bounds: dict[ir.Node, tuple[int, ...] | None] = {}
        self._main, self._assumed, self._taken, self._bytes_met = model.graph, assumed, taken, 0.0
        for root in roots(model):
            self._learn_graph(root)
        self.bytes_at_first = self._bytes_met  # of the stored tensors

    def info(self, value: ir.Value) -> Info:
        return self._info.get(value, _UNKNOWN)

    def shape(self, value: ir.Value) -> Shape | None:
        return self.info(value).shape

    def is_constant(self, value: ir.Value | None) -> bool:
        return value in self._constants.recipes

    def recipe(self, value: ir.Value) -> Callable[[], Array]:
        """A function that returns a constant's value, and stays valid after the graph is edited."""
        return self._constants.recipes[value].read

    def constant(self, value: ir.Value | None) -> Array | None:
        return self.recipe(value)() if value and self.is_constant(value) else None

    def sizes(self, value: ir.Value | None) -> Array | None:
        """The contents of a small integer tensor, such as a shape. Entries may be symbolic."""
        return self._constants.sizes(value)

    def branch_taken(self, node: ir.Node) -> ir.Graph | None:
        """The subgraph that an If always runs, if its condition is constant."""
        if (condition := self.constant(operand(node, 0))) is None or condition.size != 1:
            return self._taken.get(node)
        body = attribute(node, "then_branch" if condition.item() else "else_branch")
        return body if isinstance(body, ir.Graph) and len(body.outputs) == len(node.outputs) else None

    def concat_bounds(self, node: ir.Node) -> tuple[int, ...] | None:
        """Where each input of a Concat starts, and where the last ends. Cached, as wide ones are asked often."""
        if node not in self._concat_bounds:
            shapes = [value and self.shape(value) for value in node.inputs]
            lengths = fixed(shape[attribute(node, "axis")] if shape else None for shape in shapes)
            self._concat_bounds[node] = lengths and tuple(accumulate(lengths, initial=0))
        return self._concat_bounds[node]

    def largest_bytes(self) -> float:
        """The size of the largest tensor, with every dynamic dimension taken as 1."""
        tensors = (info for info in set(self._info.values()) if info.shape and info.dtype.is_floating_point())
        sizes = (math.prod(d for d in shape or () if isinstance(d, int)) * dtype.itemsize for dtype, shape in tensors)
        return max(sizes, default=0)

    def _learn_graph(self, graph: ir.Graph) -> None:
        for value, tensor in stored_tensors(graph).items():
            self.learn_stored(value, tensor)
            self._bytes_met += self._info[value].nbytes
        for value in graph.inputs:
            note = declared(value) if graph is self._main else rank_only(declared(value))
            self._info[value] = self._as_readers_expect(value, Info(note.dtype, self._assumed.get(value, note.shape)))
        for node in graph:
            if node.outputs and node.outputs[0] not in self._info:
                self.learn(node)

    def learn_stored(
        self, value: ir.Value, tensor: ir.TensorProtocol, exact: Callable[[], Array] | None = None
    ) -> None:
        """`exact` gives the numbers from before they were rounded, if they are known."""
        self.has_external_data |= type(tensor) is ir.ExternalTensor
        self._info[value] = info_of(tensor)
        self._constants.store(value, tensor, exact)

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """A new tensor that equals an old one has the same dynamic dimensions."""
        self._info[new] = self.info(old)

    def implies_the_same(self, node: ir.Node, index: int, new: ir.Value) -> bool:
        """Whether all that is known of a node's outputs would still hold with another input."""
        old, computes_constant = operand(node, index), any(map(self._constants.is_known, node.outputs))
        is_alike = self.info(old) == self.info(new) if old else index == 2 and has(node, Tag.LAYER)  # a new bias
        return is_alike and self._shape_data(node, [new])[0] is None and not computes_constant

    def relearn(self, node: ir.Node) -> list[ir.Value]:
        """Work out an edited node's outputs again. Returns those whose type, shape or value has changed."""
        old = [(self.info(value), self._constants.forget(value)) for value in node.outputs]
        self.invalid.pop(node, None)
        self._concat_bounds.pop(node, None)
        self.learn(node)
        changed = []
        for value, (info, was_known) in zip(node.outputs, old, strict=True):
            self._info[value] = with_symbols_of(info, self._info[value])
            if self._info[value] != info or was_known or self._constants.is_known(value):
                changed.append(value)
        return changed

    def learn(self, node: ir.Node) -> None:
        """Work out a node's outputs from its inputs."""
        inputs = [self.info(value) if value else None for value in node.inputs]
        outputs = self._infer(node, inputs)
        # The file's value_info goes stale when an input is made dynamic, so it is used only where onnx infers nothing.
        is_opaque = op(node) in ("", "Loop", "Scan") and all(i is None or i.shape is not None for i in inputs)
        for value, info in zip(node.outputs, outputs, strict=True):
            if info.shape is None:
                note = rank_only(declared(value)) if is_opaque else Info(declared(value).dtype)
                info = Info(info.dtype or note.dtype, note.shape)
            self._info[value] = (
                info if info.shape and fixed(info.shape[1:]) is not None else self._as_readers_expect(value, info)
            )
        given = [info for value, info in zip(node.outputs, outputs, strict=True) if value.name]
        # What a subgraph does, such as drawing random numbers, does not show in its node's inputs.
        if node not in self.invalid and given and given[0].dtype and not subgraphs(node):
            for value, array in zip(results(node), self._constants.learn(node, given), strict=False):
                self._info[value] = Info(self._info[value].dtype, array.shape)

    def _infer(self, node: ir.Node, inputs: list[Info | None]) -> list[Info]:
        kind, inner = op(node), subgraphs(node)
        for graph in inner:
            self._learn_graph(graph)
        outputs = [_UNKNOWN] * len(node.outputs)
        if any(attr.ref_attr_name for attr in node.attributes.data.values()):
            self.invalid[node] = "takes an attribute from the caller of its function"
        elif kind and not inner:
            try:
                outputs = infer(self.opset, node, inputs, self._shape_data(node, node.inputs))
            except Invalid as error:
                self.invalid[node] = f"does not follow the ONNX specification ({' '.join(str(error).split())[:200]})"
        if kind == BATCHNORM and node not in self.invalid and inputs and inputs[0]:
            statistics = inputs[3] or _UNKNOWN  # training mode gives such vectors too
            outputs = [inputs[0], *(statistics if value.name else _UNKNOWN for value in node.outputs[1:])]
        if kind == "If" and all(len(graph.outputs) == len(outputs) for graph in inner):
            inner = inner if (taken := self.branch_taken(node)) is None else [taken]
            outputs = [common([self.info(graph.outputs[index]) for graph in inner]) for index in range(len(outputs))]
        return outputs

    def _shape_data(self, node: ir.Node, values: Iterable[ir.Value | None]) -> list[Array | None]:
        of_any_type = node.op_type in _SIZED_BY_FLOATS
        return [self._constants.sizes(value, of_any_type) for value in values]

    def _as_readers_expect(self, value: ir.Value, info: Info, hops: int = 3) -> Info:
        """Infer a tensor's type, rank and channels backward, from the layers that consume it."""
        for node, index in value.uses():
            if index or node.graph is not value.graph or not node.outputs:
                continue
            is_unary = has(node, Tag.ELEMENTWISE) and len(node.inputs) == 1 and not has(node, Tag.CAST)
            if hops and (is_unary or op(node) == BATCHNORM):
                info = self._as_readers_expect(node.outputs[0], info, hops - 1)
            info = demanded(node, self.info(operand(node, 1) or node.outputs[0]), info)
        return info
