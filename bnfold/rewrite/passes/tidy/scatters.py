"""`x[:, :, 2:6] = y`, which exporters write as a ScatterND with a table of every position, becomes a Concat."""

import math

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import fixed
from bnfold.graph.nodes import attribute, required
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.base import Tidying
from bnfold.rewrite.policy import runtimes


class ConcatenateScatter(Tidying):
    name = "scatters"
    op_types = frozenset({"ScatterND"})

    def plan(self, node: ir.Node) -> Edit | None:
        data, indices, updates = (required(node, index) for index in range(3))
        shape, table = fixed(self.analysis.shape(data)), fixed(self.analysis.shape(indices))
        is_plain = attribute(node, "reduction", "none") == "none" and not self.analysis.is_constant(node.outputs[0])
        if not (is_plain and shape and table and self.analysis.is_constant(indices)):
            return None
        if not runtimes.is_large_scatter(math.prod(table[:-1]), math.prod(shape)):
            return None
        if not (slab := _slab(self.analysis.recipe(indices)(), shape)):
            return None
        axis, start, end = slab
        if end - start == shape[axis]:
            return self.bypass(node, updates)
        if not runtimes.copies_quickly((end - start) * math.prod(shape[axis + 1 :])):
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
