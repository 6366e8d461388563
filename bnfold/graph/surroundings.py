"""A record of part of a graph, by which to tell later whether any edit has touched it."""

from collections.abc import Iterable

import onnx_ir as ir

from bnfold.graph.analysis import Analysis


class Surroundings:
    """Some nodes with their settings, and the shape and the readers of each input that is not constant."""

    def __init__(self, analysis: Analysis, nodes: Iterable[ir.Node]) -> None:
        self._analysis, self._nodes = analysis, list(dict.fromkeys(nodes))
        self._state = self._now()

    @property
    def is_unchanged(self) -> bool:
        return self._state == self._now()

    def _now(self) -> list[object]:
        state: list[object] = []
        for node in self._nodes:
            values = [x for x in node.inputs if x and not self._analysis.is_constant(x)]
            state += (*node.attributes.data.values(), *((x, self._analysis.info(x), x.uses()) for x in values))
        return state
