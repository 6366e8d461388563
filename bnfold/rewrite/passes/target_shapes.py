"""The sizes that a Reshape or a Resize is given: where they come from, and how to change one of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import fixed
from bnfold.graph.analysis import Analysis
from bnfold.graph.inference.evaluator import Signature, find_kernel
from bnfold.graph.nodes import attribute, op, operand
from bnfold.graph.operators import Tag, has
from bnfold.rewrite.edit import New, Operand

_TARGET_INPUT = {"Reshape": 1, "Resize": 3}


def place_in_target(node: ir.Node, axis: int, rank: int) -> int | None:
    """The index of an output axis in a Reshape's `shape` or a Resize's `sizes`, if it is listed there."""
    axes = [each % rank for each in attribute(node, "axes", range(rank))]
    return axes.index(axis % rank) if axis % rank in axes else None


def with_size(analysis: Analysis, target: ir.Value, place: int, size: int) -> Operand:
    """A list of sizes with one of them changed, unless it is 0 or -1, which follow the input by themselves."""
    concat = target.producer()
    is_joined = concat is not None and op(concat) == "Concat" and not analysis.is_constant(target)
    pieces: list[Operand] = []
    for part in filter(None, concat.inputs if concat is not None and is_joined else [target]):
        if not (shape := fixed(analysis.shape(part))):
            raise Blocked("has sizes that are computed at run time", Cause.DYNAMIC)
        places = np.arange(shape[0])
        if place not in places:
            pieces.append(part)
        elif (sizes := analysis.constant(part)) is not None:
            if sizes[place] <= 0:
                return target
            pieces.append(np.where(places == place, size, sizes))
        else:
            before, after = (
                [New("Gather", [part, rest])] if rest.size else [] for rest in (places[:place], places[place + 1 :])
            )
            pieces += [*before, np.array([size], np.int64), *after]
        place -= places.size
    return pieces[0] if len(pieces) == 1 else New("Concat", pieces, {"axis": 0})


class Entry(NamedTuple):
    """One number of a small tensor, such as a shape."""

    value: ir.Value
    place: int


def target_of(analysis: Analysis, node: ir.Node) -> tuple[int, ir.Value] | None:
    """The input that gives a node's output shape, if it has one, and its index."""
    index = _TARGET_INPUT.get(op(node))
    value = operand(node, index) if index else None
    return (index, value) if index and value and analysis.shape(value) != (0,) else None


def copies(analysis: Analysis, entry: Entry) -> Iterator[tuple[Entry, list[ir.Node]]]:
    """A shape entry and all its copies, each with the consumers that do more than copy it."""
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
    if not has(node, Tag.COPIES) or index or shape is None or not all(analysis.is_constant(v) for v in settings if v):
        return None
    types = tuple(value and analysis.info(value).dtype for value in node.inputs)
    if node in analysis.invalid or not (kernel := find_kernel(analysis.opset, Signature.of(node), types)):
        return None
    marked = np.zeros(shape)
    marked.flat[entry.place] = 1
    return np.flatnonzero(kernel([marked, *map(analysis.constant, settings)])[0]).tolist()
