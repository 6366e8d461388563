"""Removes a BatchNorm, or arithmetic with a constant, by moving its map into layers."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.nodes import BATCHNORM, op
from bnfold.graph.ops.layers import LAYERS
from bnfold.graph.ops.maps import ARITHMETIC, MapNode
from bnfold.graph.refusal import Refusal
from bnfold.rewrite.edit import Edit, Pass
from bnfold.rewrite.passes.fold_maps import idioms
from bnfold.rewrite.passes.fold_maps.dead_ends import DeadEnds
from bnfold.rewrite.passes.fold_maps.placements import equalizing, placements
from bnfold.rewrite.passes.fold_maps.plan import BUDGETS, TOO_LONG, Plan, Sweep
from bnfold.rewrite.passes.fold_maps.quantizing import Harm, harm_of

Results = dict[Plan, Harm | Blocked]  # how each plan has ended


class Finished(NamedTuple):
    harm: Harm
    plan: Plan


class FoldMaps(Pass):
    name = "folding"
    op_types = ARITHMETIC | {BATCHNORM}

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self.model, self.options, dict(idioms.fused_constants(self.model)), DeadEnds())

    @cached_property
    def _layers(self) -> int:
        return len(self.model.origins.present(LAYERS))

    def plan(self, node: ir.Node) -> Edit | None:
        if (refusal := self.model.refusals.get(node)) and refusal.still_holds:
            raise refusal.blocked()
        is_norm, found = op(node) == BATCHNORM, self.model.map_of(node)
        if found is None or not (is_norm or self._is_free(node)):
            return None
        self.model.precision(node.outputs[0])
        harm, plan = self._choose(node, found)
        edit = plan.edit
        edit.replacements[node.outputs[0]] = plan.source
        edit.destinations = [*edit.parameters, *(reader for reader, _ in edit.inputs)]
        edit.counts = {"constants_folded": int(not is_norm)}
        if harm.is_excessive:
            edit.notes = [*edit.notes, f"--require-all folded {self.model.origins.describe(node)}: {harm.description}"]
        else:
            edit.noise = harm.added
        return edit

    def _choose(self, node: ir.Node, found: MapNode) -> Finished:
        results = Results()
        for ways in (placements, equalizing):
            self._race((Plan(self._sweep, node, found.operand, *parts) for parts in ways(found.map)), results)
            if not (best := _least_harmful(results)) or best.harm.is_slight:
                break
        if not best or (best.harm.is_excessive and not self.options.require_all):
            self.model.refusals[node] = refusal = self._refusal(node, results)
            raise refusal.blocked()
        return best

    def _is_free(self, node: ir.Node) -> bool:
        return node not in self._sweep.idioms and not idioms.is_parameter(self.analysis, node)

    def _race(self, plans: Iterable[Plan], results: Results) -> None:
        """Advance plans until one has finished that will do. Those that are not needed are never made."""
        for budget in BUDGETS:
            unfinished = []
            for plan in plans:
                results[plan] = result = self._advance(plan, budget)
                if result is TOO_LONG:
                    unfinished.append(plan)
                elif isinstance(result, Harm) and result.is_slight:
                    return
            if (best := _least_harmful(results)) and not best.harm.is_excessive:
                return
            plans = unfinished

    def _advance(self, plan: Plan, budget: int) -> Harm | Blocked:
        if obstacle := plan.advance(budget):
            return obstacle
        return Harm() if self.options.float_only else harm_of(plan, self.model, self._layers)

    def _refusal(self, node: ir.Node, results: Results) -> Refusal:
        """One way would be enough, so the obstacle that is easiest to remove decides."""
        backward, forward, *divided = (self._obstacle(plan, result) for plan, result in results.items())
        deciding = max(backward, forward, *divided, key=lambda blocked: blocked.cause.rank)
        divides = "" if deciding in (backward, forward) else f"; nor part each way, as {deciding}"
        reason = f"cannot go backward, as {backward}; nor forward, as {forward}{divides}"
        nodes, layers = [node], list[ir.Node]()
        for plan, result in results.items():
            if isinstance(result, Blocked):
                nodes += (*plan.visited, plan.at)
            else:  # its harm lies in these, and does not shrink as other maps go
                layers += (each for each in plan.edit.parameters if op(each) != BATCHNORM)
        return Refusal(reason, deciding.cause, self.analysis, nodes, layers)

    def _obstacle(self, plan: Plan, result: Harm | Blocked) -> Blocked:
        obstacle = Blocked(result.description, Cause.INT8) if isinstance(result, Harm) else result
        self._sweep.dead_ends.note(plan.visited, obstacle)
        if not plan.back.shifts:
            return obstacle
        name = self.model.origins.describe(plan.start)
        return self._sweep.dead_ends.deciding(obstacle, plan.source, name, plan.edit.changed)


def _least_harmful(results: Results) -> Finished | None:
    finished = (Finished(result, plan) for plan, result in results.items() if isinstance(result, Harm))
    return min(finished, key=lambda each: each.harm, default=None)
