"""Telling a Reshape or a Resize of another number of channels."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import fixed
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import attribute, op
from bnfold.rewrite.edit import New, Operand


def place_in_target(node: ir.Node, axis: int, rank: int) -> int | None:
    """Where the size of an axis of the output stands among those that a node is given."""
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
