"""Weights that are stored twice or never read, and computations that are made twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from hashlib import sha256

import onnx_ir as ir

from bnfold.graph.constants import read_tensor, stored_in
from bnfold.graph.nodes import is_needed, op, subgraphs
from bnfold.graph.operators import RANDOM, Operator
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.tidy.base import AnyType, Tidying

_SAMPLE = 64  # elements, which tell nearly all weights apart
_COMMUTING = frozenset({"Add", "And", "Equal", "Mul", "Or"})


class ShareWeights(Tidying):
    """One edit, at a graph's first node, serves the whole graph."""

    name = "sharing the weights around"
    op_types = AnyType()

    @cached_property
    def _done(self) -> set[ir.Graph]:
        return set()

    def plan(self, node: ir.Node) -> Edit | None:
        if (graph := node.graph) in self._done or graph is None:
            return None
        self._done.add(graph)
        stored = {value: value.const_value for value in graph.initializers.values()}
        stored |= {n.outputs[0]: stored_in(n) for n in graph if op(n) == "Constant" and self.model.is_editable(n)}
        unread = [value for value in stored if not is_needed(value)]
        # A lazy tensor is the result of a rewrite, and would have to be computed just to be compared.
        tensors = {
            value: tensor
            for value, tensor in stored.items()
            if tensor is not None and not isinstance(tensor, ir.LazyTensor) and self._may_move(value)
        }
        twins = {twin: first for first, *others in _equal_groups(tensors) for twin in others}
        return Edit(replacements=dict(twins), unread=unread) if twins or unread else None

    def _may_move(self, value: ir.Value) -> bool:
        is_numbers = self.analysis.is_constant(value) and self.analysis.info(value).dtype != ir.DataType.STRING
        is_free = not value.is_graph_output() and all(map(self.model.is_editable, value.consumers()))
        return is_numbers and is_free and bool(value.uses())


def _equal_groups(tensors: dict[ir.Value, ir.TensorProtocol]) -> Iterable[list[ir.Value]]:
    """Each test is dearer than the one before, and is made only where that left a doubt."""
    groups: Iterable[list[ir.Value]] = [list(tensors)]
    for test in (
        lambda tensor: (tensor.dtype, tensor.shape.numpy()),
        lambda tensor: read_tensor(tensor).flat[:_SAMPLE].tobytes(),
        lambda tensor: tensor.size > _SAMPLE and sha256(read_tensor(tensor).tobytes()).digest(),
    ):
        divided = defaultdict(list)
        for number, group in enumerate(groups):
            for value in group:
                divided[number, test(tensors[value])].append(value)
        groups = [group for group in divided.values() if len(group) > 1]
    return groups


class ComputeOnce(Tidying):
    name = "sharing"
    op_types = AnyType()

    @cached_property
    def _seen(self) -> dict[Hashable, ir.Node]:
        return {}

    def plan(self, node: ir.Node) -> Edit | None:
        inputs = list(filter(None, node.inputs))
        if op(node) in RANDOM | {"Identity"} or any(len(value.uses()) < 2 for value in inputs) or subgraphs(node):
            return None
        operands = frozenset(inputs) if op(node) in _COMMUTING else tuple(node.inputs)
        first = self._seen.setdefault((node.graph, Operator.of(node), operands), node)
        if first is node or first.graph is None:
            return None
        pairs = zip(node.outputs, first.outputs, strict=True)
        return Edit(replacements={old: new for old, new in pairs if is_needed(old)}, destinations=[first])
