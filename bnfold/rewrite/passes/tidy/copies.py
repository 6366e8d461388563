"""Slices of slices, and concatenations of concatenations, which copy their numbers twice."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.graph.nodes import attribute, op, operand, required, sole_reader
from bnfold.graph.ops.slices import Cut, cuts
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.tidy.base import Tidying


class JoinSlices(Tidying):
    """A Slice goes into its readers, if they are all Slices along other axes."""

    name = "joining"
    op_types = frozenset({"Slice"})

    def plan(self, node: ir.Node) -> Edit | None:
        result = node.outputs[0]
        if result.is_graph_output() or not result.uses() or any(op(n) != "Slice" or i for n, i in result.uses()):
            return None
        edit, own = Edit(), self._cuts(node)
        for reader in result.consumers():
            if not own.keys().isdisjoint(theirs := self._cuts(reader)):
                return None
            starts, ends, steps = np.array([*own.values(), *theirs.values()], np.int64).T.copy()
            bounds = {"starts": starts, "ends": ends, "axes": np.array([*own, *theirs], np.int64)}
            edit.inputs[reader, 0] = required(node)
            if len(reader.inputs) == 1:  # before opset 10
                edit.attributes[reader] = {name: numbers.tolist() for name, numbers in bounds.items()}
            else:
                edit.inputs |= {(reader, i): numbers for i, numbers in enumerate([*bounds.values(), steps], start=1)}
        return edit

    def _cuts(self, node: ir.Node) -> dict[int, Cut]:
        self.model.check_editable(node)
        rank = len(self.analysis.shape(required(node)) or ())
        if not rank or not all(self.analysis.is_constant(value) for value in node.inputs[1:] if value):
            raise Blocked("has settings that are computed at run time")
        found = cuts(node, [self.analysis.constant(operand(node, index)) for index in range(1, 5)])
        if not found:
            raise Blocked("names no axis")
        return {axis % rank: cut for axis, cut in found.items()}


class JoinConcats(Tidying):
    name = "flattening"
    op_types = frozenset({"Concat"})

    def plan(self, node: ir.Node) -> Edit | None:
        if self._is_inner(node.outputs[0]) or not any(map(self._is_inner, node.inputs)):
            return None
        parts, waiting = [], list(node.inputs[::-1])
        while waiting:
            if self._is_inner(value := waiting.pop()) and (inner := self.earlier(value, "Concat")):
                waiting += inner.inputs[::-1]
            else:
                parts.append(value)
        return Edit(replacements={node.outputs[0]: New("Concat", parts, like=node)})

    def _is_inner(self, value: ir.Value | None) -> bool:
        """Whether a Concat gives a tensor only to another one along the same axis."""
        inner = self.earlier(value, "Concat")
        if not (
            value
            and inner
            and (outer := sole_reader(value))
            and op(outer) == "Concat"
            and self.model.is_editable(outer)
        ):
            return False
        apart = abs(attribute(inner, "axis") - attribute(outer, "axis"))
        return apart in (0, len(self.analysis.shape(value) or ())) and not self.analysis.is_constant(value)
