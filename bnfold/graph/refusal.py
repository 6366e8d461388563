"""An obstacle that need not be looked for again while the graph around it stays as it is."""

from collections.abc import Iterable

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.analysis import Analysis


class Refusal:
    """It depends on all that surrounds `nodes`, and on `layers` only for as long as they stay, with their shapes."""

    def __init__(
        self, reason: str, cause: Cause, analysis: Analysis, nodes: Iterable[ir.Node], layers: Iterable[ir.Node]
    ) -> None:
        self._reason, self._cause, self._analysis = reason, cause, analysis
        self._nodes, self._layers = dict.fromkeys(nodes), dict.fromkeys(layers)
        self._seen = self._surroundings()

    @property
    def still_holds(self) -> bool:
        return self._seen == self._surroundings()

    def blocked(self) -> Blocked:
        return Blocked(self._reason, self._cause)

    def _surroundings(self) -> list[object]:
        """The nodes' settings, and the shape and the readers of each input that is not constant."""
        state: list[object] = [[x and self._analysis.info(x) for x in layer.inputs[:2]] for layer in self._layers]
        for node in self._nodes:
            values = [x for x in node.inputs if x and not self._analysis.is_constant(x)]
            state += (*node.attributes.data.values(), *((x, self._analysis.info(x), x.uses()) for x in values))
        return state
