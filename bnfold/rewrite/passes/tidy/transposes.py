"""Fewer Transposes, or faster ones.

Transpose ─> Relu ─> Transpose back        becomes        Relu
Transpose ─> Gather of q, k and v          becomes        Gather of q, k and v ─> a Transpose for each
"""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from bnfold.graph.nodes import attribute, op, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.settings import order_of
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.base import Tidying
from bnfold.rewrite.policy.runtimes import MOST_COPIED_PARTS, transposes_quickly

Region = dict[ir.Node, None]

_ALONG_AN_AXIS = {"Concat": 1, "LogSoftmax": 13, "Softmax": 13}  # from this opset on


Picks = dict[ir.Value, tuple[int, int]]  # tensors that each hold one index of an axis: the axis, and the index


class CancelAcross(Tidying):
    """Runs a region of elementwise operators in the layout from before a Transpose, if fewer Transposes are left."""

    name = "transposes"
    op_types = frozenset({"Transpose"})

    @cached_property
    def _tried(self) -> set[tuple[ir.Node, tuple[int, ...]]]:
        return set()

    def plan(self, node: ir.Node) -> Edit | None:
        order = order_of(node, len(self.analysis.shape(node.outputs[0]) or ()))
        region = self._region(node.outputs[0], order) if order else {}
        twins: dict[ir.Value, Operand] = {}  # each tensor in the earlier layout
        replacements: dict[ir.Value, Operand] = {}
        saved = 0
        for member in region:
            for value in (value for value in member.inputs if value and value not in twins):
                twins[value], gain = self._entering(value, order, region)
                saved += gain
            settings = {"axis": order[attribute(member, "axis", -1)]} if op(member) in _ALONG_AN_AXIS else {}
            twin = New(member.op_type, [value and twins[value] for value in member.inputs], settings, like=member)
            twins[member.outputs[0]] = twin
            for value, perm in self._leaving(member.outputs[0], order, region).items():
                is_no_op = perm == sorted(perm)
                replacements[value] = twin if is_no_op else New("Transpose", [twin], {"perm": perm})
                saved += (value is not member.outputs[0]) - (not is_no_op)
        if not replacements:  # nothing reads the region
            return None
        # A new node must not read what is being replaced, and it goes before the first place that needs it.
        entering = {value for value in twins if value.producer() not in region}
        if saved <= 0 or any(value in replacements or twins[value] in replacements for value in entering):
            return None
        places = {value: self.model.origins[producer] for value in replacements if (producer := value.producer())}
        return Edit(replacements={value: replacements[value] for value in sorted(places, key=places.__getitem__)})

    def _region(self, start: ir.Value, order: list[int]) -> Region:
        """The layout-agnostic nodes that are connected to a tensor, in graph order."""
        region, values, seen = [], [start], {start}
        for value in values:
            for node in filter(None, (value.producer(), *value.consumers())):
                if node.graph is start.graph and (node, tuple(order)) not in self._tried and self._is_free(node, order):
                    self._tried.add((node, tuple(order)))
                    region.append(node)
                    values += (joined := self._variables(node) - seen)
                    seen |= joined
        return dict.fromkeys(sorted(region, key=self.model.origins.__getitem__))

    def _is_free(self, node: ir.Node, order: list[int]) -> bool:
        is_kind = has(node, Tag.ELEMENTWISE) or self.analysis.opset >= _ALONG_AN_AXIS.get(op(node), np.inf)
        if not is_kind or not self.model.is_editable(node) or self.analysis.is_constant(node.outputs[0]):
            return False
        return all(len(self.analysis.shape(value) or ()) == len(order) for value in self._variables(node))

    def _variables(self, node: ir.Node) -> set[ir.Value]:
        return {value for value in (*node.inputs, *node.outputs) if value and not self.analysis.is_constant(value)}

    def _entering(self, value: ir.Value, order: list[int], region: Region) -> tuple[Operand, int]:
        """An operand from outside the region in the earlier layout, and how many Transposes that saves."""
        shape, back = self.analysis.shape(value) or (), {"perm": np.argsort(order).tolist()}
        if self.analysis.is_constant(value) and set(shape) <= {1}:
            return value, 0
        if self.analysis.is_constant(value):  # left to be computed, so that one in low precision stays so
            padded = New("Reshape", [value, np.array([1] * (len(order) - len(shape)) + [*shape], np.int64)])
            return New("Transpose", [padded], back), 0
        if (earlier := self.earlier(value, "Transpose")) and order_of(earlier, len(order)) == order:
            return required(earlier), not value.is_graph_output() and region.keys() >= set(value.consumers())
        return New("Transpose", [value], back), -1

    def _leaving(self, result: ir.Value, order: list[int], region: Region) -> dict[ir.Value, list[int]]:
        """What is needed of a result outside the region, each with how to make it from the earlier layout."""
        needed = {result: order} if result.is_graph_output() else {}
        for reader in (reader for reader in result.consumers() if reader not in region):
            if op(reader) == "Transpose" and reader.graph is result.graph and self.model.is_editable(reader):
                needed[reader.outputs[0]] = [order[axis] for axis in order_of(reader, len(order))]
            else:
                needed[result] = order
        return needed


class UnbindFirst(Tidying):
    """For `q, k, v = qkv.permute(2, 0, 3, 4, 1)`: each part needs only a simple Transpose, which runs faster."""

    name = "unbind"
    op_types = frozenset({"Transpose"})

    def plan(self, node: ir.Node) -> Edit | None:
        result = node.outputs[0]
        order = order_of(node, len(self.analysis.shape(result) or ()))
        if not order or order[-1] == len(order) - 1 or transposes_quickly(order) or result.is_graph_output():
            return None
        found = [self._picks(reader, len(order)) if index == 0 else {} for reader, index in result.uses()]
        picks = {value: pick for each in found for value, pick in each.items()}
        axes = {order[axis] for axis, _ in picks.values()}
        if not all(found) or len(axes) != 1 or len(picks) > MOST_COPIED_PARTS or self.analysis.is_constant(result):
            return None
        (axis,) = axes
        rest = [each - (each > axis) for each in order if each != axis]
        if axis == len(order) - 1 or not transposes_quickly(rest):
            return None

        def part(index: int) -> Operand:
            picked = New("Gather", [required(node), np.array(index, np.int64)], {"axis": axis})
            return New("Transpose", [picked], {"perm": rest})

        return Edit(replacements={value: part(index) for value, (_, index) in picks.items()})

    def _picks(self, node: ir.Node, rank: int) -> Picks:
        """The picks of a Gather with a scalar index, or of a Split whose parts are all squeezed. Otherwise empty."""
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
