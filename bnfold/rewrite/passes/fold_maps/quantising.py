"""Whether a planned fold would make the model lose accuracy in int8."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra import int8
from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import attribute, op, required
from bnfold.graph.operators import RESHAPES
from bnfold.graph.ops.layers import LAYERS
from bnfold.graph.view import ModelView
from bnfold.rewrite.passes.fold_maps.levels import levels_of
from bnfold.rewrite.passes.fold_maps.plan import Plan

# How many times the noise at one place may grow. The estimate errs on the high side, and other layers dilute it.
_SLIGHT, _ALLOWED_IN_A_LONE_LAYER, _ALLOWED = 1.5, 2.2, 3.5
_LEEWAY = 2.5  # for a map without statistics, which may even out its channels as well as the reverse
_LAYOUT = RESHAPES | {"Transpose", "Identity", "Dropout", "Cast"}


class Harm(NamedTuple):
    """What a plan does to int8 at the place where it is worst."""

    loss: float = 1.0  # a ratio of noise powers
    place: str = ""
    allowed: float = _ALLOWED

    @property
    def is_slight(self) -> bool:
        return self.loss <= _SLIGHT

    @property
    def is_allowed(self) -> bool:
        return self.loss <= self.allowed

    def __str__(self) -> str:
        return f"{self.place} would get about {10 * math.log10(self.loss):.0f} dB more noise in int8"


def harm_of(model: ModelView, plan: Plan) -> Harm:
    """Every quantiser itself folds a map that comes straight after its own layer, so that costs nothing."""
    between = (node for node in plan.visited[1:] if node not in plan.edit.parameters)
    if plan.forth.is_identity and len(plan.edit.parameters) == 1 and all(_only_passes_on(model, n) for n in between):
        return Harm()
    layers = (node for node in model.origins if op(node) in LAYERS)
    allowed = (
        _ALLOWED if next(layers, None) is not None and next(layers, None) is not None else _ALLOWED_IN_A_LONE_LAYER
    )
    allowed *= 1 if plan.norm and plan.norm.has_statistics else _LEEWAY
    loss, node = max(_losses(model, plan), key=lambda pair: pair[0], default=(1.0, plan.start))
    return Harm(loss, "its input" if node is plan.start else model.origins.describe(node), allowed)


def _only_passes_on(model: ModelView, node: ir.Node) -> bool:
    return op(node) in _LAYOUT or (op(node) == "Add" and any(map(model.analysis.is_constant, node.inputs)))


def _losses(model: ModelView, plan: Plan) -> Iterator[tuple[float, ir.Node]]:
    norm = plan.norm if plan.norm and plan.norm.has_statistics else None
    if norm and not plan.back.is_identity:
        yield int8.tensor_loss(norm, plan.back), plan.start
    for node, new in plan.edit.parameters.items():
        if isinstance(new, Linear):
            old = model.layer(node)
            if new.in_scale is not old.in_scale:
                yield int8.input_loss(new, _original_levels(model, node, old)), node
            if new.out_scale is not old.out_scale:
                yield int8.output_loss(old, new, norm, plan.back), node


def _original_levels(model: ModelView, node: ir.Node, layer: Linear) -> Affine:
    """Those of the layer's input before any fold, so that losses add up."""
    levels, is_guess = levels_of(model, required(node))
    levels = levels.rearranged(np.transpose, 2) if attribute(node, "transA") else levels
    taken = along(layer.axis, layer.in_scale, layer.in_shift)
    is_known = levels.sizes.keys() <= {layer.axis} and not (is_guess and taken.scales)
    return levels.then(taken) if is_known else IDENTITY
