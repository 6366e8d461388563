"""Operators that work within each channel."""

import numpy as np

from bnfold.algebra.affine import Affine, along
from bnfold.algebra.blocked import Blocked
from bnfold.graph.nodes import attribute, has_other_results, operand, required
from bnfold.graph.ops.resize import crops, resampled_axes
from bnfold.rewrite.passes.fold_maps.rules.base import Maps, Moves, Site, no_shift, not_along, not_negative, rule, unary

RECTIFIERS = ("Relu", "LeakyRelu", "PRelu")


def _within_channels(site: Site, step: Affine) -> Affine:
    return not_along(step, range(2 - site.rank, 0))


@unary("AveragePool", "GlobalAveragePool")
def average_pool(site: Site, step: Affine) -> Affine:
    node = site.node
    overhangs = (
        any(attribute(node, "pads", ())) or attribute(node, "ceil_mode") or "SAME" in attribute(node, "auto_pad", "")
    )
    if overhangs and attribute(node, "count_include_pad"):
        no_shift(step, "averages its padding in, so a shift would be wrong at the border")
    return _within_channels(site, step)


@unary("MaxPool", "GlobalMaxPool")
def max_pool(site: Site, step: Affine) -> Affine:
    if has_other_results(site.node):
        raise Blocked("also gives the positions of its maxima")
    return _within_channels(site, not_negative(step))


@unary("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
def reduce(site: Site, step: Affine) -> Affine:
    named = np.ravel(attribute(site.node, "axes", ()) if (given := site.constant(1)) is None else given).tolist()
    if not named and attribute(site.node, "noop_with_empty_axes"):
        return step
    if site.node.op_type != "ReduceMean":
        (no_shift if site.node.op_type == "ReduceSum" else not_negative)(step)
    axes = sorted({site.axis(axis) for axis in named or range(site.rank)})
    if attribute(site.node, "keepdims", 1):
        return not_along(step, axes)
    if site.forward:
        return not_along(step, axes).rearranged(lambda part: part.squeeze(tuple(axes)), site.rank)
    return step.rearranged(lambda part: np.expand_dims(part, axes), site.rank - len(axes))


@unary("Resize", "Upsample")
def resize(site: Site, step: Affine) -> Affine:
    if crops(site.node):
        raise Blocked("fills in a constant")
    rank = site.rank
    return not_along(step, [axis - rank for axis in resampled_axes(site.model.analysis, site.node)])


@unary(*RECTIFIERS)
def rectifier(site: Site, step: Affine) -> Affine:
    return not_negative(no_shift(step))


@rule("LayerNormalization", "InstanceNormalization")
def normalization(site: Site, maps: Maps) -> Moves:
    """These end in a scale and a bias of their own."""
    if site.forward or set(maps) != {0}:
        raise Blocked("computes statistics of its input")
    step = maps[0]
    if site.node.op_type == "InstanceNormalization":
        channels = site.shape(required(site.node, 1))[0]
        step = along(-1, *step.channels(site.axis(1), channels if isinstance(channels, int) else 0))
    if operand(site.node, 2):
        return Moves(inputs={1: Affine(step.scale), 2: step})
    return Moves(inputs={1: no_shift(step, "has no bias")})
