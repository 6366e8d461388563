"""Keeps time linear where many maps would walk the same long way in vain, as in a dense block or a residual stream."""

from collections import Counter

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked

_SHORT = 6  # nodes that any plan may visit
_PATIENCE = 8  # long plans that may fail after a node, before others give up there
_AS_BEFORE = " (found for an earlier map that went this way)"


class DeadEnds:
    def __init__(self) -> None:
        self._failures: Counter[ir.Node] = Counter()
        self._obstacles: dict[ir.Node, Blocked] = {}

    def note(self, visited: list[ir.Node], obstacle: Blocked) -> None:
        """Record a plan for a map that stays."""
        remembered = Blocked(str(obstacle).removesuffix(_AS_BEFORE) + _AS_BEFORE, obstacle.cause)
        for node in set(visited) if len(visited) > _SHORT else ():
            self._failures[node] += 1
            self._obstacles[node] = remembered

    def after(self, visited: list[ir.Node]) -> Blocked | None:
        """What stopped the others, if a plan has come to where they too often went."""
        is_hopeless = len(visited) > _SHORT and self._failures[visited[-1]] >= _PATIENCE
        return self._obstacles[visited[-1]] if is_hopeless else None
