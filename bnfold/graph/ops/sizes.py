"""Where the single numbers of a shape go, and the operators that are told their output's shape."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.dims import fixed
from bnfold.graph.analysis import Analysis
from bnfold.graph.analysis.evaluator import find_kernel
from bnfold.graph.nodes import RESHAPES, op, operand
from bnfold.graph.operators import Operator

_TARGET_INPUT = {"Reshape": 1, "Resize": 3}
_MOVERS = RESHAPES | {"Cast", "Gather", "Identity", "Slice"}


class Entry(NamedTuple):
    """One number of a small tensor."""

    value: ir.Value
    place: int


def target_of(analysis: Analysis, node: ir.Node) -> tuple[int, ir.Value] | None:
    """The input that gives a node's output shape, if it has one, and its index."""
    index = _TARGET_INPUT.get(op(node))
    value = operand(node, index) if index else None
    return (index, value) if index and value and analysis.shape(value) != (0,) else None


def copies(analysis: Analysis, entry: Entry) -> Iterator[tuple[Entry, list[ir.Node]]]:
    """A number and all its copies, each with the readers that do more than move it."""
    waiting = [entry]
    for entry in waiting:
        users = []
        for node, index in entry.value.uses():
            if (places := _moved(analysis, node, index, entry)) is None:
                users.append(node)
            waiting += (moved for place in places or () if (moved := Entry(node.outputs[0], place)) not in waiting)
        yield entry, users


def _moved(analysis: Analysis, node: ir.Node, index: int, entry: Entry) -> list[int] | None:
    if (
        op(node) == "Concat"
        and len(analysis.shape(entry.value) or ()) == 1
        and (bounds := analysis.concat_bounds(node))
    ):
        return [bounds[index] + entry.place]
    shape, settings = fixed(analysis.shape(entry.value)), node.inputs[1:]
    if op(node) not in _MOVERS or index or shape is None or not all(analysis.is_constant(v) for v in settings if v):
        return None
    types = tuple(value and analysis.info(value).dtype for value in node.inputs)
    if node in analysis.invalid or not (kernel := find_kernel(analysis.opset, Operator.of(node), types)):
        return None
    marked = np.zeros(shape)
    marked.flat[entry.place] = 1
    return np.flatnonzero(kernel([marked, *map(analysis.constant, settings)])[0]).tolist()
