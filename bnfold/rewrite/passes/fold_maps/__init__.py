"""Removes a BatchNorm, or arithmetic with a constant, by moving its map into layers."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.nodes import BATCHNORM, op, required
from bnfold.graph.ops.maps import ARITHMETIC
from bnfold.rewrite.edit import Edit, Pass
from bnfold.rewrite.passes.fold_maps import idioms
from bnfold.rewrite.passes.fold_maps.dead_ends import DeadEnds
from bnfold.rewrite.passes.fold_maps.plan import Plan, Sweep

BUDGETS = (3, 12, 48, 256)  # of nodes: plans advance side by side, so that a short one wins over a long one


class FoldMaps(Pass):
    name = "folding"
    op_types = ARITHMETIC | {BATCHNORM}

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self.model, self.options, dict(idioms.fused_constants(self.model)), DeadEnds())

    def plan(self, node: ir.Node) -> Edit | None:
        is_norm, found = op(node) == BATCHNORM, self.model.map_of(node)
        if found is None or not (is_norm or self._is_free(node)):
            return None
        self.model.precision(node.outputs[0])
        edit = self._first_to_finish(
            [Plan(self._sweep, node, found.operand, *parts) for parts in _divisions(found.map)]
        )
        edit.replacements[node.outputs[0]] = required(node, found.operand)
        edit.destinations = [*edit.parameters, *(reader for reader, _ in edit.inputs)]
        edit.counts = {"constants_folded": int(not is_norm)}
        return edit

    def _is_free(self, node: ir.Node) -> bool:
        return node not in self._sweep.idioms and not idioms.is_parameter(self.analysis, node)

    def _first_to_finish(self, plans: list[Plan]) -> Edit:
        obstacles: dict[Plan, Blocked] = {}
        for budget in BUDGETS:
            for plan in (plan for plan in plans if plan not in obstacles):
                try:
                    if plan.advance(budget):
                        return plan.edit
                except Blocked as blocked:
                    obstacles[plan] = blocked
        too_long = Blocked(f"more than {BUDGETS[-1]} nodes would be involved", Cause.NO_GAIN)
        found = [obstacles.get(plan, too_long) for plan in plans]
        for plan, obstacle in zip(plans, found, strict=True):
            self._sweep.dead_ends.note(plan.visited, obstacle)
        raise _explained(*found)


def _divisions(step: Affine) -> Iterator[tuple[Affine, Affine]]:
    """Ways to write a map as a part that goes backward, followed by a part that goes forward."""
    yield step, IDENTITY
    yield IDENTITY, step
    scale, shift = step.scale, step.shift
    if step.scales and step.shifts:
        yield Affine(shift=shift / scale), Affine(scale)
        yield Affine(scale), Affine(shift=shift)
    if (scale < 0).any():  # a Relu or a MaxPool on one side passes only the magnitude
        sign = np.where(scale < 0, -1.0, 1.0)
        yield Affine(sign, shift / abs(scale)), Affine(abs(scale))
        yield Affine(abs(scale)), Affine(sign, shift)


def _explained(backward: Blocked, forward: Blocked, *divided: Blocked) -> Blocked:
    """One way would be enough, so the obstacle that is easiest to remove decides."""
    deciding = max(backward, forward, *divided, key=lambda blocked: blocked.cause.rank)
    divides = "" if deciding in (backward, forward) else f"; nor part each way, as {deciding}"
    return Blocked(f"cannot go backward, as {backward}; nor forward, as {forward}{divides}", deciding.cause)
