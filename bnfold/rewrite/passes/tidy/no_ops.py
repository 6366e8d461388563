"""No-ops, which hand on their input as it is, and dead nodes, whose results nothing needs."""

import numpy as np
import onnx_ir as ir

from bnfold.graph.nodes import attribute, has_other_results, is_needed, op, operand, required
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.ops.settings import is_shifted, padding_of, resampled_axes
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.base import AnyType, Tidying

_WIDER = {
    ir.DataType.FLOAT16: (ir.DataType.FLOAT, ir.DataType.DOUBLE),
    ir.DataType.FLOAT: (ir.DataType.DOUBLE,),
    ir.DataType.INT32: (ir.DataType.INT64,),
}


class DropNoOps(Tidying):
    name = "no-ops"
    op_types = tagged(Tag.VARIADIC, Tag.RESHAPE, Tag.CAST) | {
        *"AveragePool Dropout Expand Identity MaxPool Pad Resize Slice Split Tile".split()
    }

    def plan(self, node: ir.Node) -> Edit | None:
        if has_other_results(node):
            return None
        if has(node, Tag.CAST):
            return self._cast(node)
        return self.bypass(node, required(node)) if self._is_no_op(node) else None

    def _is_no_op(self, node: ir.Node) -> bool:
        if op(node) in ("Identity", "Dropout"):
            return self.model.affine_of(node) is not None
        if has(node, Tag.VARIADIC):
            return len(node.inputs) == 1
        shape = self.analysis.shape(required(node))
        if op(node) == "Pad":
            padding = padding_of(self.analysis, node)
            return not any(padding.before + padding.after)
        if has(node, Tag.POOL):
            sizes = {*attribute(node, "kernel_shape"), *attribute(node, "strides", ())}
            return sizes == {1} and not any(attribute(node, "pads", ()))
        if op(node) == "Resize" and shape is not None:
            return not is_shifted(node) and not resampled_axes(self.analysis, node)
        if op(node) == "Slice" and (steps := operand(node, 4)) and np.any(self.analysis.constant(steps) != 1):
            return False
        return shape is not None and shape == self.analysis.shape(node.outputs[0])

    def _cast(self, node: ir.Node) -> Edit | None:
        """A Cast is a no-op if the type stays, or if it only undoes a Cast to a wider type."""
        source = required(node)
        given, wanted = (self.analysis.info(value).dtype for value in (source, node.outputs[0]))
        if wanted and given == wanted:
            return self.bypass(node, source)
        if not (first := self.earlier(source, "Cast")) or self.analysis.info(required(first)).dtype != wanted:
            return None
        return self.bypass(node, required(first)) if given in _WIDER.get(wanted, ()) else None


class DropNeutral(Tidying):
    """Adding zeros, or multiplying by ones. A vector stays, as it may be a LayerNorm's, which runtimes fuse."""

    name = "neutral-arithmetic"
    op_types = frozenset({"Add", "Mul"})

    def plan(self, node: ir.Node) -> Edit | None:
        table, source = node.inputs if self.analysis.is_constant(node.inputs[0]) else node.inputs[::-1]
        if not (source and table and self.analysis.is_constant(table)):
            return None
        shape, dims = self.analysis.shape(source), self.analysis.shape(table) or ()
        if len(dims) - dims.count(1) == 1 or shape is None or shape != self.analysis.shape(node.outputs[0]):
            return None
        return self.bypass(node, source) if np.all(self.analysis.constant(table) == (op(node) == "Mul")) else None


class DropDead(Tidying):
    name = "dead-nodes"
    op_types = AnyType()

    def plan(self, node: ir.Node) -> Edit | None:
        is_dead = not any(map(is_needed, node.outputs)) and not self.holds_kept(node)
        return Edit(unread=node.outputs[:1]) if is_dead and node.outputs else None
