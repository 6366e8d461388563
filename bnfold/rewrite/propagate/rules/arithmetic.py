"""Operators with several operands."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine
from bnfold.algebra.blocked import Blocked
from bnfold.graph.nodes import op, readers, required
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.view import ModelView
from bnfold.rewrite.propagate.rules.base import RULES, Moves, Site, Transforms, is_absorber, no_shift, rule


@rule(*tagged(Tag.SUM))
def add(site: Site, transforms: Transforms) -> Moves:
    """All operands take the same scale. One of them can take the whole shift."""
    signs = [1, -1] if site.node.op_type == "Sub" else [1] * len(site.node.inputs)
    readiness = [_readiness(site.model, value) if value else 0 for value in site.node.inputs]
    if not site.forward:
        transform, taker = transforms[0], readiness.index(max(readiness))
        scaled = dict.fromkeys(range(len(signs)), Affine(transform.scale))
        return Moves(inputs=scaled | {taker: Affine(transform.scale, signs[taker] * transform.shift)})
    scale = next((Affine(transform.scale) for transform in transforms.values() if transform.scales), IDENTITY)
    shift = sum((signs[index] * transform.shift for index, transform in transforms.items()), np.zeros(()))
    inputs = {index: Affine(transforms.get(index, IDENTITY).scale).undoing(scale) for index in range(len(signs))}
    takers = [index for index in inputs if index not in transforms and readiness[index] >= _ALONE]
    if takers and (scale.scale != 0).all():
        inputs[takers[0]] = Affine(inputs[takers[0]].scale, signs[takers[0]] * shift / scale.scale)
        return Moves(inputs, {0: scale})
    return Moves(inputs, {0: Affine(scale.scale, shift)})


@rule("Mul", "Div")
def multiply(site: Site, transforms: Transforms) -> Moves:
    """Either factor can take a scale. A shift crosses only if the other factor is constant."""
    analysis, node = site.model.analysis, site.node
    divides = node.op_type == "Div"
    index = int(not analysis.is_constant(node.inputs[0]) or divides)
    if (constant := analysis.constant(node.inputs[index])) is None:
        if site.forward and divides and 1 in transforms:
            raise Blocked("divides by the tensor")
        scales = [no_shift(transform) for transform in transforms.values()]
        if site.forward:
            return Moves(outputs={0: scales[0] if len(scales) == 1 else scales[0].then(scales[1])})
        best = 0 if divides else max((0, 1), key=lambda i: _readiness(site.model, required(node, i)))
        return Moves(inputs={best: scales[0]})
    (transform,) = transforms.values()
    factor = 1 / constant.astype(np.float64) if divides else constant
    rescale = {index: Affine(1 / transform.scale if divides else transform.scale)}
    if not transform.shifts:
        return Moves(rescale)
    if site.forward:
        return Moves(rescale, {0: Affine(shift=transform.shift * factor)})
    return Moves(rescale | {1 - index: Affine(shift=transform.shift / (transform.scale * factor))})


_NEVER, _SHARED, _ALONE, _CONSTANT = range(4)  # no layer, a layer with other readers, one without, a constant


def _readiness(model: ModelView, value: ir.Value) -> int:
    """A guess at how easily a tensor's producer takes any transform. A wrong guess only loses a fold."""
    if model.analysis.is_constant(value):
        return _CONSTANT
    best = _ALONE
    for _ in range(8):
        best = best if len(readers(value)) == 1 and not value.is_graph_output() else _SHARED
        node = value.producer()
        if is_absorber(node):
            return best
        if node is None or op(node) not in RULES or has(node, Tag.RECTIFIER) or not model.is_editable(node):
            break
        if has(node, Tag.SUM) and any(map(model.analysis.is_constant, node.inputs)):
            return best
        operands = [v for v in node.inputs if v and not model.analysis.is_constant(v)] or [required(node)]
        direct = [v for v in operands if has(v.producer(), Tag.LAYER)] if has(node, Tag.SUM) else []
        value = (direct or operands)[0]
    return _NEVER
