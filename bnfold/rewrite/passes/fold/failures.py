"""What is remembered of folds that failed, so that time stays linear in the size of the graph."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.analysis import Analysis
from bnfold.rewrite.propagate import Propagation

_SHORT = 6  # nodes that any propagation may visit
_PATIENCE = 8  # long propagations that may fail after a node, before others give up there
_AS_BEFORE = " (found for an earlier transform that went this way)"
_BY_POLICY = (Cause.PRECISION, Cause.INT8)  # these depend on a transform's own numbers, and say nothing of the next


class Refusal:
    """Why a node stays. It is not looked at again until something changes around `nodes`, or a shape of `layers`."""

    def __init__(self, why: Blocked, analysis: Analysis, nodes: Iterable[ir.Node], layers: Iterable[ir.Node]) -> None:
        self.blocked, self._analysis = why.detached, analysis
        self._nodes, self._layers = dict.fromkeys(nodes), dict.fromkeys(layers)
        self._seen = self._surroundings()

    @property
    def still_holds(self) -> bool:
        return self._seen == self._surroundings()

    def _surroundings(self) -> list[object]:
        """The nodes' attributes, and the shape and the readers of each input that is not constant."""
        state: list[object] = [[x and self._analysis.info(x) for x in layer.inputs[:2]] for layer in self._layers]
        for node in self._nodes:
            values = [x for x in node.inputs if x and not self._analysis.is_constant(x)]
            state += (*node.attributes.data.values(), *((x, self._analysis.info(x), x.uses()) for x in values))
        return state


class DeadEnds:
    """In a dense block or a residual stream, many transforms would walk the same long way in vain."""

    def __init__(self) -> None:
        self._failures: Counter[ir.Node] = Counter()
        self._obstacles: dict[ir.Node, Blocked] = {}
        self._shifted_by: dict[ir.Value, str] = {}

    def after(self, visited: list[ir.Node]) -> Blocked | None:
        """The cached obstacle, if a long propagation has reached a node past which many others have failed."""
        return self._obstacles.get(visited[-1]) if len(visited) > _SHORT else None

    def note(self, way: Propagation, obstacle: Blocked, source: ir.Value, name: str) -> Blocked:
        """Record a way that failed, for the node `name` that reads `source`. Returns the obstacle to report."""
        if obstacle.cause in _BY_POLICY:
            return self._rival(way, source, name) or obstacle
        for node in set(way.visited) if len(way.visited) > _SHORT else ():
            self._failures[node] += 1
            if self._failures[node] >= _PATIENCE:
                self._obstacles[node] = Blocked(str(obstacle).removesuffix(_AS_BEFORE) + _AS_BEFORE, obstacle.cause)
        return obstacle

    def _rival(self, way: Propagation, source: ir.Value, name: str) -> Blocked | None:
        """Several BatchNorms may each want to shift one tensor. Whatever the options, only the first could fold."""
        if not way.backward.shifts:
            return None
        for value in way.edit.changed:
            if (rival := self._shifted_by.get(value, name)) != name:
                return Blocked(f"it shares a tensor with {rival}, and only one of them could fold")
        self._shifted_by[source] = name
        return None
