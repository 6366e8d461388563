"""A Transpose whose result is taken apart along one axis, as in `q, k, v = qkv.permute(2, 0, 3, 4, 1)`."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bnfold.graph.nodes import attribute, op, required, sole_reader
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.tidy.base import Tidying
from bnfold.rewrite.passes.tidy.layout import order_of

_MOST_PARTS = 4  # as each gets a Transpose of its own

Picks = dict[ir.Value, tuple[int, int]]  # tensors that each hold one index of an axis: the axis, and the index


class UnbindFirst(Tidying):
    """onnxruntime moves the last axis several times as fast if no other moves too, so the parts are transposed."""

    name = "dividing"
    op_types = frozenset({"Transpose"})

    def plan(self, node: ir.Node) -> Edit | None:
        result = node.outputs[0]
        order = order_of(node, len(self.analysis.shape(result) or ()))
        if not order or order[-1] == len(order) - 1 or _moves_one_axis(order) or result.is_graph_output():
            return None
        found = [self._picks(reader, len(order)) if index == 0 else {} for reader, index in result.uses()]
        picks = {value: pick for each in found for value, pick in each.items()}
        axes = {order[axis] for axis, _ in picks.values()}
        if not all(found) or len(axes) != 1 or len(picks) > _MOST_PARTS or self.analysis.is_constant(result):
            return None
        (axis,) = axes
        rest = [each - (each > axis) for each in order if each != axis]
        if axis == len(order) - 1 or not _moves_one_axis(rest):
            return None

        def part(index: int) -> Operand:
            picked = New("Gather", [required(node), np.array(index, np.int64)], {"axis": axis})
            return New("Transpose", [picked], {"perm": rest})

        return Edit(replacements={value: part(index) for value, (_, index) in picks.items()})

    def _picks(self, node: ir.Node, rank: int) -> Picks:
        """Empty unless a node gives nothing else: a Gather of one index, or a Split whose parts are all squeezed."""
        if op(node) not in ("Gather", "Split") or not self.model.is_editable(node):
            return {}
        axis = attribute(node, "axis", 0) % rank
        if op(node) == "Gather":
            indices = self.analysis.constant(node.inputs[1])
            return {} if indices is None or indices.ndim else {node.outputs[0]: (axis, int(indices))}
        shape, picks = self.analysis.shape(required(node)) or (), Picks()
        for index, part in enumerate(node.outputs):
            if (reader := sole_reader(part)) is None or op(reader) != "Squeeze" or not self.model.is_editable(reader):
                return {}
            if self.analysis.shape(reader.outputs[0]) != shape[:axis] + shape[axis + 1 :]:
                return {}
            picks[reader.outputs[0]] = axis, index
        return picks if all((self.analysis.shape(part) or shape)[axis] == 1 for part in node.outputs) else {}


def _moves_one_axis(order: Sequence[int]) -> bool:
    """Whether all the others keep their order."""
    return any((rest := [axis for axis in order if axis != moved]) == sorted(rest) for moved in order)
