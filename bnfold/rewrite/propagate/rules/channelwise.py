"""Rules for operators that compute within each channel: pools, activations, normalizations and arithmetic."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.blocked import Blocked
from bnfold.graph.nodes import attribute, has_other_results, op, operand, readers, required
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.ops.settings import crops, resampled_axes
from bnfold.graph.view import ModelView
from bnfold.rewrite.propagate.rules.base import (
    RULES,
    Moves,
    Site,
    Transforms,
    is_absorber,
    no_shift,
    not_along,
    not_negative,
    rule,
    unary,
)


def _within_channels(site: Site, transform: Affine) -> Affine:
    return not_along(transform, range(2 - site.rank, 0))


@unary("AveragePool", "GlobalAveragePool")
def average_pool(site: Site, transform: Affine) -> Affine:
    node = site.node
    overhangs = (
        any(attribute(node, "pads", ())) or attribute(node, "ceil_mode") or "SAME" in attribute(node, "auto_pad", "")
    )
    if overhangs and attribute(node, "count_include_pad"):
        no_shift(transform, "averages its padding in, so a shift would be wrong at the border")
    return _within_channels(site, transform)


@unary("MaxPool", "GlobalMaxPool")
def max_pool(site: Site, transform: Affine) -> Affine:
    if has_other_results(site.node):
        raise Blocked("also gives the positions of its maxima")
    return _within_channels(site, not_negative(transform))


@unary(*tagged(Tag.REDUCTION))
def reduce(site: Site, transform: Affine) -> Affine:
    named = np.ravel(attribute(site.node, "axes", ()) if (given := site.constant(1)) is None else given).tolist()
    if not named and attribute(site.node, "noop_with_empty_axes"):
        return transform
    if site.node.op_type != "ReduceMean":
        (no_shift if site.node.op_type == "ReduceSum" else not_negative)(transform)
    axes = sorted({site.axis(axis) for axis in named or range(site.rank)})
    if attribute(site.node, "keepdims", 1):
        return not_along(transform, axes)
    if site.forward:
        return not_along(transform, axes).rearranged(lambda part: part.squeeze(tuple(axes)), site.rank)
    return transform.rearranged(lambda part: np.expand_dims(part, axes), site.rank - len(axes))


@unary(*tagged(Tag.RESIZE))
def resize(site: Site, transform: Affine) -> Affine:
    if crops(site.node):
        raise Blocked("fills in a constant")
    rank = site.rank
    return not_along(transform, [axis - rank for axis in resampled_axes(site.model.analysis, site.node)])


@unary(*tagged(Tag.RECTIFIER))
def rectifier(site: Site, transform: Affine) -> Affine:
    return not_negative(no_shift(transform))


@rule("LayerNormalization", "InstanceNormalization")
def normalization(site: Site, transforms: Transforms) -> Moves:
    """These end in a scale and a bias of their own."""
    if site.forward or set(transforms) != {0}:
        raise Blocked("computes statistics of its input")
    transform = transforms[0]
    if site.node.op_type == "InstanceNormalization":
        channels = site.shape(required(site.node, 1))[0]
        transform = along(-1, *transform.channels(site.axis(1), channels if isinstance(channels, int) else 0))
    if operand(site.node, 2):
        return Moves(inputs={1: Affine(transform.scale), 2: transform})
    return Moves(inputs={1: no_shift(transform, "has no bias")})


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
