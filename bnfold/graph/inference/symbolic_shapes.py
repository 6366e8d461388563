"""Follows shape arithmetic where some sizes are dynamic. Such a tensor is a small array of objects, each a Dim."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, Symbolic, any_integer, may_be_negative, product, ratio, unknown
from bnfold.graph.inference.evaluator import Kernel
from bnfold.graph.nodes import op
from bnfold.graph.operators import Tag, has, tagged

_MOVED_INPUTS = {**dict.fromkeys(tagged(Tag.COPIES), slice(1)), "Concat": slice(None), "Where": slice(1, 3)}


def is_followed(node: ir.Node) -> bool:
    return op(node) in _MOVED_INPUTS or has(node, Tag.ON_SHAPES)


class SymbolicShapes:
    def __init__(self) -> None:
        self._results: dict[tuple[str, Dim, Dim], Dim] = {}  # so that a repeated sum is known to be the same

    def anything(self, shape: tuple[int, ...]) -> Array:
        """An array of fresh symbolic integers, which may be negative."""
        return np.array([any_integer() for _ in np.ndindex(shape)], object).reshape(shape)

    def follow(self, node: ir.Node, kernel: Kernel, inputs: Sequence[Array | None]) -> Sequence[Array]:
        """A node's outputs, or none if they cannot be told."""
        if node.op_type in _MOVED_INPUTS:
            return _move(kernel, list(inputs), _MOVED_INPUTS[node.op_type])
        first, *others = (array for array in inputs if array is not None)
        if node.op_type == "ReduceProd":
            is_whole = first.ndim == 1 and not any(axes.dtype == object for axes in others)
            (ones,) = kernel([np.ones(first.shape), *inputs[1:]]) if is_whole else (first,)
            return [np.full(ones.shape, product(first.flat), object)] if is_whole and ones.size == 1 else []
        if len(others) != 1 or (node.op_type == "Mod" and node.attributes):
            return []
        result = np.array(np.frompyfunc(partial(self._combine, node.op_type, kernel), 2, 1)(first, *others), object)
        return [] if None in result else [result]

    def _combine(self, op_type: str, kernel: Kernel, a: Dim, b: Dim) -> Dim | None:
        if not isinstance(a, Symbolic) and not isinstance(b, Symbolic):
            return int(kernel([np.array(a), np.array(b)])[0])
        match op_type:
            case "Equal":  # exporters compare a shape with -1
                return 1 if a == b else 0 if _is_below(a, b) or _is_below(b, a) else None
            case "Mul":
                return a * b
            case "Div" if (quotient := ratio(a, b)) is not None:
                return quotient
            case "Add" | "Sub" if b == 0:
                return a
        is_signed = op_type == "Sub" or may_be_negative(a) or may_be_negative(b)
        return self._results.setdefault((op_type, a, b), any_integer() if is_signed else unknown())


def _is_below(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and a < 0 and not may_be_negative(b)


def _move(kernel: Kernel, inputs: list[Array | None], moved: slice) -> list[Array]:
    """onnxruntime cannot hold symbols, so it moves their indices in a table, and we look the results up."""
    table: list[Dim] = []
    for index in range(len(inputs))[moved]:
        array = np.asarray(inputs[index])
        inputs[index] = np.arange(len(table), len(table) + array.size).reshape(array.shape)
        table += array.ravel().tolist()
    if any(array is not None and array.dtype == object for array in inputs):
        return []
    return [np.array(table, object)[places, ...] for places in kernel(inputs)]
