"""What is known about every tensor without running the model: its type, its shape and perhaps its value."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from bnfold import limits
from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Open, Shape, fixed
from bnfold.errors import BadInput
from bnfold.graph.constants import EVALUATORS, read_tensor, stored_in
from bnfold.graph.nodes import (
    BATCHNORM,
    attribute,
    attributes_of,
    describe,
    op,
    operand,
    peeks,
    required,
    roots,
    subgraphs,
)
from bnfold.graph.shapes import Info, Invalid, common, declared, demanded, inference, rank_only, with_symbols_of

_SMALL = 64  # elements; enough for any shape
_LARGEST_KEPT = 4096  # elements; larger tensors are read anew each time, so that they do not pile up
_LONGEST_RECIPE = 64  # operators behind one large constant
_SAME_SHAPE = frozenset({BATCHNORM, "Identity", "Relu", "Sigmoid", "Tanh"})
_INDICES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_UNKNOWN = Info()


class Analysis:
    """One pass in graph order. `assumed` gives other shapes to some of the model's inputs."""

    def __init__(self, model: ir.Model, assumed: Mapping[ir.Value, Shape] = {}) -> None:
        imports = [root.opset_imports for root in roots(model)]
        self.opset = next((i[domain] for i in imports for domain in ("", "ai.onnx") if domain in i), 0)
        self.invalid: dict[ir.Node, str] = {}
        self.has_external_data = False
        self._info: dict[ir.Value, Info] = {}
        self._recipes: dict[ir.Value, Callable[[], Array]] = {}
        self._recipe_lengths: dict[ir.Value, int] = {}
        self._open_sizes: dict[ir.Value, Array] = {}
        self._concat_bounds: dict[ir.Node, tuple[int, ...] | None] = {}
        self._main, self._assumed, self._computed_bytes = model.graph, assumed, 0
        self._infer = inference(self.opset)
        with np.errstate(all="ignore"):
            for root in roots(model):
                self._learn_graph(root)

    def info(self, value: ir.Value) -> Info:
        return self._info.get(value, _UNKNOWN)

    def shape(self, value: ir.Value) -> Shape | None:
        return self.info(value).shape

    def is_constant(self, value: ir.Value | None) -> bool:
        return value in self._recipes

    def recipe(self, value: ir.Value) -> Callable[[], Array]:
        """A function that gives a constant, whatever becomes of the graph."""
        return self._recipes[value]

    def constant(self, value: ir.Value | None) -> Array | None:
        return self._recipes[value]() if value in self._recipes and value else None

    def concat_bounds(self, node: ir.Node) -> tuple[int, ...] | None:
        """Where each input of a Concat starts, and where the last ends. Kept, as a wide one is asked for each input."""
        if node not in self._concat_bounds:
            shapes = [value and self.shape(value) for value in node.inputs]
            lengths = fixed(shape[attribute(node, "axis")] if shape else None for shape in shapes)
            self._concat_bounds[node] = lengths and tuple(accumulate(lengths, initial=0))
        return self._concat_bounds[node]

    def largest_bytes(self) -> float:
        """The size of the largest tensor, with every open size taken as 1."""
        tensors = (info for info in set(self._info.values()) if info.shape and info.dtype.is_floating_point())
        sizes = (math.prod(d for d in shape or () if isinstance(d, int)) * dtype.itemsize for dtype, shape in tensors)
        return max(sizes, default=0)

    def _learn_graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                self.learn_stored(value, value.const_value)
        for node in graph:
            if op(node) == "Constant" and node.outputs and (tensor := stored_in(node)) is not None:
                self.learn_stored(node.outputs[0], tensor)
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
        shape = tuple(tensor.shape.numpy())
        self.has_external_data |= isinstance(tensor, ir.ExternalTensor)
        kept: list[Array] = []

        def read() -> Array:
            try:
                array = kept[0] if kept else read_tensor(tensor)
            except (AssertionError, TypeError, ValueError):
                raise BadInput(f"the data of tensor '{value.name}' does not match its type and shape") from None
            if not kept and array.size <= _LARGEST_KEPT:
                kept.append(array)
            return array

        self._info[value], self._recipes[value] = Info(tensor.dtype, shape), exact or read

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """A new tensor that equals an old one has the same open sizes."""
        self._info[new] = self.info(old)

    def implies_the_same(self, node: ir.Node, old: ir.Value, new: ir.Value) -> bool:
        """Whether all that is known of a node's outputs still holds when it reads `new` in place of `old`."""
        computes_constant = any(value in self._recipes or value in self._open_sizes for value in node.outputs)
        return self.info(old) == self.info(new) and self._shape_data(node, new) is None and not computes_constant

    def relearn(self, node: ir.Node) -> list[ir.Value]:
        """Work out an edited node's outputs again. Returns those of which something else is known now."""
        old = [(self.info(v), self._recipes.pop(v, None), self._open_sizes.pop(v, None)) for v in node.outputs]
        self.invalid.pop(node, None)
        self._concat_bounds.pop(node, None)
        self.learn(node)
        changed = []
        for value, (info, recipe, sizes) in zip(node.outputs, old, strict=True):
            self._info[value] = with_symbols_of(info, self._info[value])
            if self._info[value] != info or recipe or sizes is not None or value in self._recipes:
                changed.append(value)
        return changed

    def learn(self, node: ir.Node) -> None:
        """Work out a node's outputs from its inputs."""
        inner = subgraphs(node)
        for graph in inner:
            self._learn_graph(graph)
        inputs = [self.info(value) if value else None for value in node.inputs]
        outputs = [_UNKNOWN] * len(node.outputs)
        if any(attr.ref_attr_name for attr in node.attributes.data.values()):
            self.invalid[node] = "takes an attribute from the caller of its function"
        elif op(node) and not inner and all(info is None or info.dtype for info in inputs):
            try:
                outputs = self._infer(node, inputs, [self._shape_data(node, value) for value in node.inputs])
            except Invalid as error:
                self.invalid[node] = f"does not follow the ONNX specification ({' '.join(str(error).split())[:200]})"
        if op(node) == BATCHNORM and node not in self.invalid and inputs and inputs[0]:
            outputs[0] = inputs[0]
        if op(node) == "If" and all(len(graph.outputs) == len(outputs) for graph in inner):
            outputs = [common([self.info(graph.outputs[index]) for graph in inner]) for index in range(len(outputs))]
        # The file's notes go stale when an input is opened up, so they count only where nothing else could.
        is_opaque = (not op(node) or op(node) in ("Loop", "Scan")) and all(
            i is None or i.shape is not None for i in inputs
        )
        for value, info in zip(node.outputs, outputs, strict=True):
            if info.shape is None:
                note = rank_only(declared(value)) if is_opaque else Info(declared(value).dtype)
                info = Info(info.dtype or note.dtype, note.shape)
            self._info[value] = (
                info if info.shape and fixed(info.shape[1:]) is not None else self._as_readers_expect(value, info)
            )
        if node not in self.invalid and outputs[0].dtype:
            self._learn_value(node, outputs[0])

    def _shape_data(self, node: ir.Node, value: ir.Value | None) -> Array | None:
        """The contents of an input that may decide a shape."""
        if value in self._recipes and value:
            dtype, shape = self._info[value]
            if dtype in _INDICES or node.op_type in ("Resize", "Upsample", "Range"):
                return self._recipes[value]() if math.prod(fixed(shape) or ()) <= _SMALL else None
        return self._open_sizes.get(value) if value else None

    def _learn_value(self, node: ir.Node, info: Info) -> None:
        output = node.outputs[0]
        operands = [None if peeks(node, index) else value for index, value in enumerate(node.inputs)]
        inputs = [value for value in operands if value]
        if op(node) == "Shape" and (dims := self.shape(required(node))) is not None:
            part = slice(attribute(node, "start"), attribute(node, "end"))
            self._learn_small(output, lambda: _cast(np.array(dims[part], object), info.dtype))
        if not all(value in self._recipes or value in self._open_sizes for value in inputs):
            return
        if (shape := fixed(info.shape)) is None or info.dtype == ir.DataType.STRING:
            return
        self._charge(node, math.prod(shape), info.dtype, inputs)
        if not (evaluate := EVALUATORS.get(op(node))):
            return
        attributes = attributes_of(node)
        sources = [v and (self._recipes.get(v) or partial(self._open_sizes.get, v)) for v in operands]

        def compute() -> Array:
            arrays = (source() if source else None for source in sources)
            return _cast(np.asarray(evaluate(attributes, shape, *arrays)), info.dtype).reshape(shape)

        length = 1 + sum(self._recipe_lengths.get(value, 0) for value in inputs)
        if math.prod(shape) <= _SMALL:
            self._learn_small(output, compute)
        elif length <= _LONGEST_RECIPE and all(value in self._recipes for value in inputs):
            self._recipes[output], self._recipe_lengths[output] = compute, length

    def _learn_small(self, value: ir.Value, compute: Callable[[], Array]) -> None:
        # It fails where an open size is used as a number, and then the value is simply not known.
        with suppress(ArithmeticError, IndexError, TypeError, ValueError):
            array = compute()
            if array.dtype == object:
                self._open_sizes[value] = array
            else:
                self._recipes[value] = lambda: array

    def _charge(self, node: ir.Node, elements: int, dtype: ir.DataType, inputs: list[ir.Value]) -> None:
        """Refuse a small file that asks for a huge constant, before anything tries to make it."""
        if elements <= _SMALL:
            return
        grown = int((elements - sum(math.prod(fixed(self.shape(v)) or ()) for v in inputs)) * dtype.itemsize)
        self._computed_bytes += max(grown, 0)
        if grown > limits.COMPUTED_CONSTANT_BYTES or self._computed_bytes > limits.ALL_COMPUTED_CONSTANTS_BYTES:
            raise BadInput(
                f"{describe(node)} computes a constant of {grown / limits.GIB:,.1f} GiB; the limit is"
                f" {limits.COMPUTED_CONSTANT_BYTES // limits.GIB} GiB for one"
                f" and {limits.ALL_COMPUTED_CONSTANTS_BYTES // limits.GIB} GiB for all"
            )

    def _as_readers_expect(self, value: ir.Value, info: Info, hops: int = 3) -> Info:
        """Fill in what the layers that read a tensor demand of it: its type, rank and channels."""
        for node, index in value.uses():
            if index or node.graph is not value.graph or not node.outputs:
                continue
            if op(node) in _SAME_SHAPE and hops:
                info = self._as_readers_expect(node.outputs[0], info, hops - 1)
            info = demanded(node, self.info(operand(node, 1) or node.outputs[0]), info)
        return info


def _cast(array: Array, dtype: ir.DataType) -> Array:
    if array.dtype == object and dtype in _INDICES[:2] and any(isinstance(item, Open) for item in array.flat):
        return array
    return array.astype(dtype.numpy(), copy=False)
