"""Operators with several operands."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine
from bnfold.algebra.blocked import Blocked
from bnfold.graph.nodes import SUMS, op, readers, required
from bnfold.graph.ops.layers import LAYERS
from bnfold.graph.view import ABSORBERS, ModelView
from bnfold.rewrite.passes.fold_maps.rules.base import RULES, Maps, Moves, Site, no_shift, rule
from bnfold.rewrite.passes.fold_maps.rules.channelwise import RECTIFIERS


@rule(*SUMS)
def add(site: Site, maps: Maps) -> Moves:
    """All operands take the same scale. One of them can take the whole shift."""
    signs = [1, -1] if site.node.op_type == "Sub" else [1] * len(site.node.inputs)
    readiness = [_readiness(site.model, value) if value else 0 for value in site.node.inputs]
    if not site.forward:
        step, taker = maps[0], readiness.index(max(readiness))
        scaled = dict.fromkeys(range(len(signs)), Affine(step.scale))
        return Moves(inputs=scaled | {taker: Affine(step.scale, signs[taker] * step.shift)})
    scale = next((Affine(step.scale) for step in maps.values() if step.scales), IDENTITY)
    shift = sum((signs[index] * step.shift for index, step in maps.items()), np.zeros(()))
    inputs = {index: Affine(maps.get(index, IDENTITY).scale).undoing(scale) for index in range(len(signs))}
    if any(step.scales for step in inputs.values()):
        with site.if_exact():
            site.model.precision(site.node.outputs[0]).check_inverse(scale, 0.0)
    takers = [index for index in inputs if index not in maps and readiness[index] >= _ALONE]
    if takers and (scale.scale != 0).all():
        inputs[takers[0]] = Affine(inputs[takers[0]].scale, signs[takers[0]] * shift / scale.scale)
        return Moves(inputs, {0: scale})
    return Moves(inputs, {0: Affine(scale.scale, shift)})


@rule("Mul", "Div")
def multiply(site: Site, maps: Maps) -> Moves:
    """Either factor can take a scale. A shift crosses only if the other factor is constant."""
    analysis, node = site.model.analysis, site.node
    divides = node.op_type == "Div"
    index = int(not analysis.is_constant(node.inputs[0]) or divides)
    if (constant := analysis.constant(node.inputs[index])) is None:
        if site.forward and divides and 1 in maps:
            raise Blocked("divides by the tensor")
        steps = [no_shift(step) for step in maps.values()]
        if site.forward:
            return Moves(outputs={0: steps[0] if len(steps) == 1 else steps[0].then(steps[1])})
        best = 0 if divides else max((0, 1), key=lambda i: _readiness(site.model, required(node, i)))
        return Moves(inputs={best: steps[0]})
    (step,) = maps.values()
    factor = 1 / constant.astype(np.float64) if divides else constant
    rescale = {index: Affine(1 / step.scale if divides else step.scale)}
    if not step.shifts:
        return Moves(rescale)
    if site.forward:
        return Moves(rescale, {0: Affine(shift=step.shift * factor)})
    return Moves(rescale | {1 - index: Affine(shift=step.shift / (step.scale * factor))})


_NEVER, _SHARED, _ALONE, _CONSTANT = range(4)


def _readiness(model: ModelView, value: ir.Value) -> int:
    """A guess at how easily a tensor's producer takes any map. A wrong guess only loses a fold."""
    if model.analysis.is_constant(value):
        return _CONSTANT
    best = _ALONE
    for _ in range(8):
        best = best if len(readers(value)) == 1 and not value.is_graph_output() else _SHARED
        node = value.producer()
        if op(node) in ABSORBERS:
            return best
        if node is None or op(node) not in RULES or op(node) in RECTIFIERS or not model.is_editable(node):
            break
        if op(node) in SUMS and any(map(model.analysis.is_constant, node.inputs)):
            return best
        operands = [v for v in node.inputs if v and not model.analysis.is_constant(v)] or [required(node)]
        direct = [v for v in operands if op(v.producer()) in LAYERS] if op(node) in SUMS else []
        value = (direct or operands)[0]
    return _NEVER
