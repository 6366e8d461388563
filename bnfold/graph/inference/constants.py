"""Constant propagation: initializers, Constant nodes, and all that can be computed from them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold import limits
from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Symbolic, fixed, product
from bnfold.errors import BadInput
from bnfold.graph.inference.evaluator import CannotEvaluate, Kernel, Signature, can_return, find_kernel
from bnfold.graph.inference.symbolic_shapes import SymbolicShapes, is_followed
from bnfold.graph.nodes import attribute, describe, op, reads_only_shape, required, results
from bnfold.graph.operators import Tag, has
from bnfold.graph.shapes import Info
from bnfold.graph.storage import read_tensor

_LONGEST_SHAPE = 64
_LARGEST_KEPT = 4096  # elements; larger tensors are read or computed anew each time, so that they do not pile up
_LONGEST_RECIPE = 128  # operators that are run for one large constant
_MOST_GROWTH = 2**26  # bytes, not counting upcasts; a constant that outgrows its inputs by more is not computed
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


class Recipe(NamedTuple):
    """How to get a constant. Large ones are not kept in memory."""

    read: Callable[[], Array]
    steps: int = 0  # the operators that this runs


class Constants:
    """`infos` holds the type and shape of every tensor that has been met."""

    def __init__(self, opset: int, infos: Mapping[ir.Value, Info]) -> None:
        self.recipes: dict[ir.Value, Recipe] = {}
        self.symbolic_shapes: dict[ir.Value, Array] = {}
        self._too_large: set[ir.Value] = set()
        self._opset, self._infos, self._follower, self._computed_bytes = opset, infos, SymbolicShapes(), 0

    def store(self, value: ir.Value, tensor: ir.TensorProtocol, exact: Callable[[], Array] | None) -> None:
        kept: list[Array] = []

        def read() -> Array:
            array = kept[0] if kept else read_tensor(tensor)
            if not kept and array.size <= _LARGEST_KEPT:
                kept.append(array)
            return array

        self.recipes[value] = Recipe(exact or read)

    def is_known(self, value: ir.Value | None) -> bool:
        """Whether a tensor is constant, or a shape with dynamic dimensions."""
        return value in self.recipes or value in self.symbolic_shapes

    def forget(self, value: ir.Value) -> bool:
        """Returns whether anything was known."""
        return bool(self.recipes.pop(value, None)) | (self.symbolic_shapes.pop(value, None) is not None)

    def sizes(self, value: ir.Value | None, of_any_type: bool = False) -> Array | None:
        """The contents of a tensor that may decide a shape."""
        if value not in self.recipes or not value:
            return self.symbolic_shapes.get(value) if value else None
        info = self._infos[value]
        is_wanted = (of_any_type or info.dtype in _SIZE_TYPES) and _elements(info) <= _LONGEST_SHAPE
        return self.recipes[value].read() if is_wanted else None

    def learn(self, node: ir.Node, outputs: Sequence[Info]) -> list[Array]:
        """Work out what can be known of a valid node's results. Returns those that were computed at once.

        `outputs` describes only those that are not left out.
        """
        if op(node) in ("Shape", "Size") and (dims := self._infos[required(node)].shape) is not None:
            part = dims[attribute(node, "start") : attribute(node, "end")]
            return self._keep(node, [np.array(part if op(node) == "Shape" else product(dims), object)], outputs)
        inputs = [value for index, value in enumerate(node.inputs) if value and not reads_only_shape(node, index)]
        if all(value in self.recipes or value in self._too_large for value in inputs):
            return self._learn_constant(node, inputs, outputs) if inputs else []
        if is_followed(node) and all(i.dtype in _SIZE_TYPES and _elements(i) <= _LONGEST_SHAPE for i in outputs):
            return self._learn_symbolic_shapes(node, outputs)
        return []

    def _learn_constant(self, node: ir.Node, inputs: list[ir.Value], outputs: Sequence[Info]) -> list[Array]:
        elements, given = (sum(map(_elements, infos)) for infos in (outputs, [self._infos[v] for v in inputs]))
        if has(node, Tag.SELECTS) and given <= _LARGEST_KEPT:
            elements = given
        if elements == math.inf or not outputs[0].dtype or outputs[0].dtype == ir.DataType.STRING:
            return []
        if self._charge(node, (elements - given) * outputs[0].dtype.itemsize) or self._too_large.intersection(inputs):
            self._too_large.update(results(node))
            return []
        steps = 1 + sum(self.recipes[value].steps for value in inputs)
        # Runtimes pick integer kernels by the quantization nodes, and a Dropout may be in training mode.
        stays = has(node, Tag.RANDOM, Tag.QUANTIZATION) or op(node) == "Dropout"
        if stays or steps > _LONGEST_RECIPE or not (kernel := self._kernel(node, outputs)):
            return []
        # An input whose type is all that counts need not be constant.
        sources = [v and (self.recipes[v].read if v in inputs else partial(np.zeros, 1)) for v in node.inputs]

        def compute() -> list[Array]:
            return kernel([source() if source else None for source in sources])

        if elements <= _LARGEST_KEPT:
            with suppress(CannotEvaluate):  # it may lie in a branch that is never taken
                return self._keep(node, compute(), outputs)
            return []
        for index, (value, info) in enumerate(zip(results(node), outputs, strict=True)):
            self.recipes[value] = Recipe(partial(_result, describe(node), compute, index, info), steps)
        return []

    def _learn_symbolic_shapes(self, node: ir.Node, outputs: Sequence[Info]) -> list[Array]:
        inputs = [self.sizes(value) for value in node.inputs]
        for index, value in enumerate(node.inputs):
            if value and inputs[index] is None:
                if op(node) != "Concat" or (shape := fixed(self._infos[value].shape)) is None:
                    return []
                inputs[index] = self._follower.anything(shape)
        is_cast_to_truth = op(node) in ("Cast", "Concat") and outputs[0].dtype == ir.DataType.BOOL
        if not is_cast_to_truth and (kernel := self._kernel(node, outputs)):
            with suppress(CannotEvaluate, OverflowError):
                return self._keep(node, self._follower.follow(node, kernel, inputs), outputs)
        return []

    def _kernel(self, node: ir.Node, outputs: Sequence[Info]) -> Kernel | None:
        if not all(can_return(info.dtype) for info in outputs):
            return None
        return find_kernel(self._opset, Signature.of(node), tuple([v and self._infos[v].dtype for v in node.inputs]))

    def _keep(self, node: ir.Node, arrays: Sequence[Array], outputs: Sequence[Info]) -> list[Array]:
        for value, array, info in zip(results(node), arrays, outputs, strict=False):
            if array.dtype == object and any(isinstance(item, Symbolic) for item in array.flat):
                self.symbolic_shapes[value] = array
            else:
                self.recipes[value] = Recipe(array.astype(info.dtype.numpy(), copy=False).view)
        return list(arrays)

    def _charge(self, node: ir.Node, grown: float) -> bool:
        """Refuse a small file that asks for a huge constant. Returns whether this one is too large to compute."""
        self._computed_bytes += int(grown) if grown > _LARGEST_KEPT else 0
        if grown > limits.COMPUTED_CONSTANT_BYTES or self._computed_bytes > limits.ALL_COMPUTED_CONSTANTS_BYTES:
            raise BadInput(
                f"{describe(node)} computes a constant of {grown / limits.GIB:,.1f} GiB; the limit is"
                f" {limits.COMPUTED_CONSTANT_BYTES // limits.GIB} GiB for one"
                f" and {limits.ALL_COMPUTED_CONSTANTS_BYTES // limits.GIB} GiB for all"
            )
        return grown > _MOST_GROWTH


def _elements(info: Info) -> float:
    return math.inf if (shape := fixed(info.shape)) is None else math.prod(shape)


def _result(description: str, compute: Callable[[], list[Array]], index: int, info: Info) -> Array:
    try:
        array = compute()[index]
    except CannotEvaluate as error:
        raise BadInput(f"{description} cannot be computed from its constant inputs: {error}") from None
    assert array.shape == info.shape, f"{description} has another shape than was inferred"
    return array
