"""Weights that are stored twice or never read, and computations that are made twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from hashlib import sha256

import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.inference.evaluator import Signature
from bnfold.graph.nodes import is_needed, op, subgraphs
from bnfold.graph.operators import Tag, has
from bnfold.graph.storage import every_graph, first_bytes, read_tensor, stored_tensors
from bnfold.rewrite.edit import Edit, Operand
from bnfold.rewrite.passes.base import AnyType, Tidying

_SAMPLE = 64  # elements, which tell nearly all weights apart


class ShareWeights(Tidying):
    """The numbers stay bit for bit the same, so one edit, at the first node, serves the whole model."""

    name = "duplicate-weights"
    op_types = AnyType()

    @cached_property
    def _is_done(self) -> bool:
        return False

    def plan(self, node: ir.Node) -> Edit | None:
        if self._is_done or node.graph is not self.model.origins.model.graph:
            return None
        self._is_done = True
        twins: dict[ir.Value, Operand] = {}
        unread: list[ir.Value] = []
        for stored in map(stored_tensors, every_graph(self.model.origins.model)):
            free = {value: tensor for value, tensor in stored.items() if self._may_move(value)}
            unread += (value for value in free if not value.uses())
            # A lazy tensor is the result of a rewrite, and would have to be computed just to be compared.
            tensors = {v: tensor for v, tensor in free.items() if v.uses() and not isinstance(tensor, ir.LazyTensor)}
            twins |= {twin: first for first, *others in _equal_groups(self.analysis, tensors) for twin in others}
        return Edit(replacements=twins, unread=unread) if twins or unread else None

    def _may_move(self, value: ir.Value) -> bool:
        nodes = filter(None, (value.producer(), *value.consumers())) if self.model.spared else ()
        is_text = self.analysis.info(value).dtype == ir.DataType.STRING
        return not is_text and not value.is_graph_output() and all(map(self.model.is_editable, nodes))


def _equal_groups(analysis: Analysis, tensors: dict[ir.Value, ir.TensorProtocol]) -> Iterable[list[ir.Value]]:
    """Compares types and shapes, then the first numbers, and only then all of them."""
    groups: Iterable[list[ir.Value]] = [list(tensors)]
    for test in (
        analysis.info,
        lambda value: first_bytes(tensors[value], _SAMPLE),
        lambda value: tensors[value].size > _SAMPLE and sha256(read_tensor(tensors[value]).tobytes()).digest(),
    ):
        divided = defaultdict(list)
        for number, group in enumerate(groups):
            for value in group:
                divided[number, test(value)].append(value)
        groups = [group for group in divided.values() if len(group) > 1]
    return groups


class EliminateCommonSubexpressions(Tidying):
    name = "common-subexpressions"
    op_types = AnyType()

    @cached_property
    def _seen(self) -> dict[Hashable, ir.Node]:
        return {}

    def plan(self, node: ir.Node) -> Edit | None:
        # An Identity that is still there gives an output its name, and such a Dropout is in training mode.
        if has(node, Tag.RANDOM) or op(node) in ("Identity", "Dropout") or subgraphs(node):
            return None
        operands = frozenset(node.inputs) if has(node, Tag.COMMUTATIVE) else tuple(node.inputs)
        first = self._seen.setdefault((node.graph, Signature.of(node), operands), node)
        if first is node or first.graph is None:
            return None
        pairs = zip(node.outputs, first.outputs, strict=True)
        replacements: dict[ir.Value, Operand] = {old: new for old, new in pairs if is_needed(old)}
        return Edit(replacements=replacements, destinations=[first]) if replacements else None
