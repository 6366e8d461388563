"""Ifs of which only one branch can run."""

from functools import cached_property

import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import required, subgraphs, walk
from bnfold.graph.operators import Tag, tagged
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.base import Context, Tidying

_RECURRENT_RANK = 3
_MOST_TRIALS = 4  # in one sweep, as each analyses the whole model again


class TakeBranch(Tidying):
    name = "constant-ifs"
    op_types = frozenset({"If"})

    @cached_property
    def _never_run(self) -> set[ir.Node]:
        """The nodes in branches that are about to go. No sample could check a rewrite there."""
        choices = self.model.origins.present(self.op_types)
        taken = {node: body for node in choices if (body := self.analysis.branch_taken(node)) is not None}
        return {each for node in taken for body in subgraphs(node) if body is not taken[node] for each in walk(body)}

    def plan(self, node: ir.Node) -> Edit | None:
        if (body := self.analysis.branch_taken(node)) is None or self.holds_kept(node) or node in self._never_run:
            return None
        return _inlining(node, body)


class DropFailingBranch(Tidying):
    """PyTorch exports `squeeze` on a dynamic dimension as an If between two ranks, and an LSTM takes only one."""

    name = "failing-branches"
    op_types = frozenset({"If"})

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._undecided: set[ir.Node] = set()  # tried, with no single branch working

    @cached_property
    def _trials(self) -> int:
        return 0

    @cached_property
    def _layers(self) -> list[ir.Node]:
        return self.model.origins.present(tagged(Tag.RECURRENT))

    def plan(self, node: ir.Node) -> Edit | None:
        if node in self._undecided or self._trials == _MOST_TRIALS:
            return None
        if self.holds_kept(node) or not self._picks_a_rank(node):
            return None
        inputs = [required(each) for each in self._layers if each.graph is node.graph and self.model.is_editable(each)]
        if not (in_doubt := [value for value in inputs if self.analysis.shape(value) is None]):
            return None
        self._trials += 1
        working = [body for body in subgraphs(node) if not self._fails(node, body, in_doubt)]
        if len(working) == 1:
            return _inlining(node, working[0])
        self._undecided.add(node)
        return None

    def _picks_a_rank(self, node: ir.Node) -> bool:
        bodies = subgraphs(node)
        if [len(body.outputs) for body in bodies] != [len(node.outputs)] * 2:
            return False
        pairs = zip(*(map(self.analysis.shape, body.outputs) for body in bodies), strict=True)
        return any(a is not None and b is not None and len(a) != len(b) for a, b in pairs)

    def _fails(self, node: ir.Node, body: ir.Graph, inputs: list[ir.Value]) -> bool:
        shapes = map(Analysis(self.model.origins.model, taken={node: body}).shape, inputs)
        return any(shape is not None and len(shape) != _RECURRENT_RANK for shape in shapes)


def _inlining(node: ir.Node, body: ir.Graph) -> Edit:
    return Edit(inlined={node: body}, replacements=dict(zip(node.outputs, body.outputs, strict=True)))
