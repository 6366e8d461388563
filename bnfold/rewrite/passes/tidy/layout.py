"""Reshapes and transposes that undo each other."""

import onnx_ir as ir

from bnfold.graph.constants import RESHAPES
from bnfold.graph.nodes import attribute, op, required, sole_reader
from bnfold.rewrite.edit import Edit, Pass

_LONGEST_CHAIN = 4


class CancelLayout(Pass):
    name = "cancelling"
    op_types = RESHAPES | {"Transpose"}

    def plan(self, node: ir.Node) -> Edit | None:
        if not (self.options.tidy or node in self.model.rewired):
            return None
        return self._transposes(node) if op(node) == "Transpose" else self._reshapes(node)

    def _earlier(self, node: ir.Node, kinds: frozenset[str]) -> ir.Node | None:
        earlier = required(node).producer()
        return earlier if earlier is not None and op(earlier) in kinds and self.model.is_editable(earlier) else None

    def _reshapes(self, node: ir.Node) -> Edit | None:
        shape, first = self.analysis.shape(node.outputs[0]), node
        for _ in range(_LONGEST_CHAIN):
            if shape is None or (earlier := self._earlier(first, RESHAPES)) is None:
                break
            if self.analysis.shape(source := required(first := earlier)) == shape:
                return Edit(replacements={node.outputs[0]: source}, counts={"nodes_tidied": 1})
        return None

    def _transposes(self, node: ir.Node) -> Edit | None:
        first = self._earlier(node, frozenset({"Transpose"}))
        if first is None or (shape := self.analysis.shape(source := required(first))) is None:
            return None
        axes = range(len(shape))
        inner, outer = (attribute(each, "perm") or axes[::-1] for each in (first, node))
        if (order := [inner[axis] for axis in outer]) == list(axes):
            return Edit(replacements={node.outputs[0]: source}, counts={"nodes_tidied": 1})
        if sole_reader(first.outputs[0]):
            return Edit(inputs={(node, 0): source}, attributes={node: {"perm": order}}, counts={"nodes_tidied": 1})
        return None
