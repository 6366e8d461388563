"""Whether a planned fold would make the model lose accuracy in int8."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra import int8
from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import RESHAPES, attribute, op, required
from bnfold.graph.ops.projections import data_index
from bnfold.graph.ops.spelled_out import is_part_of_batchnorm
from bnfold.graph.view import ModelView
from bnfold.rewrite.passes.fold_maps.levels import levels_of
from bnfold.rewrite.passes.fold_maps.plan import Plan

# Noise is counted in multiples of what a layer had. The estimate errs on the high side, by about 2 dB.
_SLIGHT = 0.5  # added by one fold, and not worth a search for a better placement
_AT_ONE_PLACE, _IN_A_LONE_LAYER = 3.5, 2.2
_BUDGET_PER_LAYER, _LEAST_BUDGET = 0.3, 3.5  # added by all the folds of a model together
_LEEWAY = 2.5  # for a map without statistics, which is as likely to even its channels out as to spread them
_LAYOUT = RESHAPES | {"Transpose", "Identity", "Dropout", "Cast"}


class Harm(NamedTuple):
    """What a plan does to int8. Of two, the smaller is the better."""

    is_excessive: bool = False
    added: float = 0.0
    description: str = ""

    @property
    def is_slight(self) -> bool:
        return self.added <= _SLIGHT and not self.is_excessive


def harm_of(plan: Plan, model: ModelView, layers: int) -> Harm:
    if _is_routine(model, plan):
        return Harm()
    losses = list(_losses(model, plan))
    leeway = 1 if plan.norm and plan.norm.has_statistics else _LEEWAY
    worst, node = max(losses, key=lambda pair: pair[0], default=(1.0, plan.start))
    added = sum(max(loss / leeway - 1, 0) for loss, _ in losses)
    place = "its input" if node is plan.start else model.origins.describe(node)
    description = f"{place} would get about {10 * math.log10(max(worst, 1)):.0f} dB more noise in int8"
    if worst > leeway * (_AT_ONE_PLACE if layers > 1 or plan.forth.is_identity else _IN_A_LONE_LAYER):
        return Harm(True, added, description)
    is_over_budget = added > _SLIGHT and model.noise + added > max(_LEAST_BUDGET, _BUDGET_PER_LAYER * layers)
    return Harm(is_over_budget, added, f"{description}, on top of what other folds add")


def _is_routine(model: ModelView, plan: Plan) -> bool:
    """Whether it is a BatchNorm or a bias straight after its own layer, which every quantizer would fold itself."""
    between = (node for node in plan.visited[1:] if node not in plan.edit.parameters)
    is_adjacent = (
        plan.forth.is_identity and len(plan.edit.parameters) == 1 and all(_only_passes_on(model, n) for n in between)
    )
    return is_adjacent and (plan.back.scale.size == 1 or is_part_of_batchnorm(model.analysis, plan.start))


def _only_passes_on(model: ModelView, node: ir.Node) -> bool:
    return op(node) in _LAYOUT or (op(node) == "Add" and any(map(model.analysis.is_constant, node.inputs)))


def _losses(model: ModelView, plan: Plan) -> Iterator[tuple[float, ir.Node]]:
    norm = plan.norm if plan.norm and plan.norm.has_statistics else None
    if norm and not plan.back.is_identity:
        yield int8.tensor_loss(norm, plan.back), plan.start
    for node, new in plan.edit.parameters.items():
        if isinstance(new, Linear):
            old = model.linear(node)
            if new.in_scale is not old.in_scale:
                yield int8.input_loss(new, _original_levels(model, node, old)), node
            if new.out_scale is not old.out_scale:
                yield int8.output_loss(old, new, norm, plan.back), node


def _original_levels(model: ModelView, node: ir.Node, layer: Linear) -> Affine:
    """Those of the layer's input before any fold, so that losses add up."""
    levels, is_guess = levels_of(model, required(node, data_index(model.analysis, node)))
    levels = levels.rearranged(np.transpose, 2) if attribute(node, "transA") else levels
    taken = along(layer.axis, layer.in_scale, layer.in_shift)
    is_known = levels.sizes.keys() <= {layer.axis} and not (is_guess and taken.scales)
    return levels.then(taken) if is_known else IDENTITY
