"""`x[:, :, 2:6] = y`, which exporters write as a ScatterND with a table of every position."""

import math

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import fixed
from bnfold.graph.nodes import attribute, required
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.tidy.base import Tidying

# Slices and a Concat are faster only within these limits, as measured in onnxruntime and OpenVINO.
_FEWEST_WRITES = 256  # as each node takes time to start
_MOST_NUMBERS_PER_WRITE = 16  # in the whole tensor, which is now copied twice
_SHORTEST_RUN = 16  # numbers that are copied at once


class ConcatenateScatter(Tidying):
    name = "replacing"
    op_types = frozenset({"ScatterND"})

    def plan(self, node: ir.Node) -> Edit | None:
        data, indices, updates = (required(node, index) for index in range(3))
        shape, table = fixed(self.analysis.shape(data)), fixed(self.analysis.shape(indices))
        is_plain = attribute(node, "reduction", "none") == "none" and not self.analysis.is_constant(node.outputs[0])
        if not (is_plain and shape and table and self.analysis.is_constant(indices)):
            return None
        writes = math.prod(table[:-1])
        if writes < _FEWEST_WRITES or math.prod(shape) > writes * _MOST_NUMBERS_PER_WRITE:
            return None
        if not (slab := _slab(self.analysis.recipe(indices)(), shape)):
            return None
        axis, start, end = slab
        if end - start == shape[axis]:
            return self.bypass(node, updates)
        if (end - start) * math.prod(shape[axis + 1 :]) < _SHORTEST_RUN:
            return None

        def kept(first: int, stop: int) -> list[Operand]:
            return [New("Slice", [data, *np.array([[first], [stop], [axis]], np.int64)])] if first < stop else []

        joined = New("Concat", [*kept(0, start), updates, *kept(end, shape[axis])], {"axis": axis}, like=node)
        return Edit(replacements={node.outputs[0]: joined})


def _slab(indices: Array, shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """An axis, a start and an end, if the indices list just those positions, in order, and every one on other axes."""
    *box, depth = indices.shape
    if len(box) != depth or depth > len(shape):
        return None
    axis = next((axis for axis in range(depth) if box[axis] != shape[axis]), 0)
    positions = np.where(indices < 0, indices + shape[:depth], indices)
    start, wanted = int(positions.flat[axis]), np.moveaxis(np.indices(box), 0, -1)
    wanted[..., axis] += start
    is_inside = 0 <= start <= shape[axis] - box[axis] and tuple(box[axis + 1 :]) == shape[axis + 1 : depth]
    return (axis, start, start + box[axis]) if is_inside and np.array_equal(positions, wanted) else None
