"""Keeps time linear where many maps would walk the same long way in vain, as in a dense block or a residual stream."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause

_SHORT = 6  # nodes that any plan may visit
_PATIENCE = 8  # long plans that may fail after a node, before others give up there
_AS_BEFORE = " (found for an earlier map that went this way)"
_DOUBTS = (Cause.PRECISION, Cause.INT8)  # these stop a plan that is exact


class DeadEnds:
    """What stopped a plan only for its own numbers does not stop a sound one, so the two kinds are counted apart."""

    def __init__(self) -> None:
        self._failures: Counter[tuple[ir.Node, bool]] = Counter()
        self._obstacles: dict[tuple[ir.Node, bool], Blocked] = {}
        self._claims: dict[ir.Value, str] = {}

    def note(self, visited: list[ir.Node], obstacle: Blocked) -> None:
        """Record a plan for a map that stays."""
        remembered = Blocked(str(obstacle).removesuffix(_AS_BEFORE) + _AS_BEFORE, obstacle.cause)
        for node in set(visited) if len(visited) > _SHORT else ():
            self._failures[key := (node, obstacle.cause in _DOUBTS)] += 1
            if self._failures[key] >= _PATIENCE:
                self._obstacles[key] = remembered

    def after(self, visited: list[ir.Node], is_doubted: bool) -> Blocked | None:
        """What stopped the others, if a plan has come to where they too often went."""
        if len(visited) <= _SHORT:
            return None
        return self._obstacles.get((visited[-1], False)) or self._obstacles.get((visited[-1], is_doubted))

    def deciding(self, obstacle: Blocked, source: ir.Value, name: str, changed: Iterable[ir.Value]) -> Blocked:
        """Of the maps that would each shift one tensor their own way, only the first stays for a mere doubt."""
        if obstacle.cause not in _DOUBTS:
            return obstacle
        if rival := next((self._claims[value] for value in changed if self._claims.get(value, name) != name), None):
            return Blocked(f"it shares a tensor with {rival}, and only one of them could fold")
        self._claims[source] = name
        return obstacle
