"""Transposes around operators that work in any layout, as Keras leaves them around each activation."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from bnfold.graph.nodes import attribute, op, required
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.tidy.base import Tidying
from bnfold.rewrite.passes.tidy.layout import order_of

_ELEMENTWISE = frozenset(
    """Abs Add And Cast Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu
    Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Swish Tanh ThresholdedRelu Where""".split()
)
_ALONG_AN_AXIS = {"Concat": 1, "LogSoftmax": 13, "Softmax": 13}  # from this opset on


class CancelAcross(Tidying):
    """Runs a whole region of such operators in the layout from before a Transpose, if fewer Transposes are left."""

    name = "cancelling, across its readers,"
    op_types = frozenset({"Transpose"})

    @cached_property
    def _tried(self) -> set[tuple[ir.Node, tuple[int, ...]]]:
        return set()

    def plan(self, node: ir.Node) -> Edit | None:
        if (shape := self.analysis.shape(node.outputs[0])) is None:
            return None
        order = order_of(node, len(shape))
        if not (region := self._region(node.outputs[0], order)):
            return None
        back, edit, gain = np.argsort(order).tolist(), Edit(), 0
        twins: dict[ir.Value, Operand] = {}  # each tensor in the earlier layout
        for member in region:
            for value in (value for value in member.inputs if value and value not in twins):
                twins[value], saved = self._entering(value, order, back, region)
                gain += saved
            settings = {"axis": order[attribute(member, "axis", -1)]} if op(member) in _ALONG_AN_AXIS else {}
            inputs, result = [value and twins[value] for value in member.inputs], member.outputs[0]
            twins[result] = twin = New(member.op_type, inputs, settings, like=member)
            outside = [reader for reader in result.consumers() if reader not in region]
            undoing = [reader for reader in outside if self._is_transpose(reader, back) and reader.graph is node.graph]
            edit.replacements.update((reader.outputs[0], twin) for reader in undoing[:1])
            gain += bool(undoing)
            if len(outside) > bool(undoing) or result.is_graph_output():
                edit.replacements[result] = New("Transpose", [twin], {"perm": order})
                gain -= 1
        # A new node goes before the first place that needs it, and must not read what is being replaced.
        places = {value: self.model.origins[producer] for value in edit.replacements if (producer := value.producer())}
        edit.replacements = {value: edit.replacements[value] for value in sorted(places, key=places.__getitem__)}
        entering = (value for value in twins if value.producer() not in region)
        is_closed = any(v in places or not places.keys().isdisjoint(_sources(v)) for v in entering)
        return edit if gain > 0 and not is_closed else None

    def _region(self, start: ir.Value, order: list[int]) -> dict[ir.Node, None]:
        """The nodes, in graph order, that are joined to a tensor and do not mind its layout."""
        region, values = [], [start]
        for value in values:
            for node in filter(None, (value.producer(), *value.consumers())):
                if node.graph is start.graph and (node, tuple(order)) not in self._tried and self._is_free(node, order):
                    self._tried.add((node, tuple(order)))
                    region.append(node)
                    values += (v for v in (*node.inputs, *node.outputs) if v and not self.analysis.is_constant(v))
        return dict.fromkeys(sorted(region, key=self.model.origins.__getitem__))

    def _is_free(self, node: ir.Node, order: list[int]) -> bool:
        is_kind = op(node) in _ELEMENTWISE or self.analysis.opset >= _ALONG_AN_AXIS.get(op(node), np.inf)
        if not is_kind or not self.model.is_editable(node) or self.analysis.is_constant(node.outputs[0]):
            return False
        variables = [v for v in (*node.inputs, *node.outputs) if v and not self.analysis.is_constant(v)]
        return all(len(self.analysis.shape(value) or ()) == len(order) for value in variables)

    def _is_transpose(self, node: ir.Node | None, order: list[int]) -> bool:
        is_transpose = node is not None and op(node) == "Transpose" and self.model.is_editable(node)
        return node is not None and is_transpose and order_of(node, len(order)) == order

    def _entering(
        self, value: ir.Value, order: list[int], back: list[int], region: dict[ir.Node, None]
    ) -> tuple[Operand, int]:
        """An operand from outside the region in the earlier layout, and how many Transposes that saves."""
        shape, producer = self.analysis.shape(value) or (), value.producer()
        if self.analysis.is_constant(value) and set(shape) <= {1}:
            return value, 0
        if self.analysis.is_constant(value):  # left to be computed, so that one in a narrow type stays so
            padded = New("Reshape", [value, np.array([1] * (len(order) - len(shape)) + [*shape], np.int64)])
            return New("Transpose", [padded], {"perm": back}), 0
        if producer is not None and self._is_transpose(producer, order):
            is_spent = not value.is_graph_output() and all(reader in region for reader in value.consumers())
            return required(producer), is_spent
        return New("Transpose", [value], {"perm": back}), -1


def _sources(value: ir.Value) -> Sequence[ir.Value | None]:
    return producer.inputs if (producer := value.producer()) is not None and op(producer) == "Transpose" else ()
