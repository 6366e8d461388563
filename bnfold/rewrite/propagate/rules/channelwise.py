"""Operators that work within each channel."""

import numpy as np

from bnfold.algebra.affine import Affine, along
from bnfold.algebra.blocked import Blocked
from bnfold.graph.nodes import attribute, has_other_results, operand, required
from bnfold.graph.operators import Tag, tagged
from bnfold.graph.ops.resize import crops, resampled_axes
from bnfold.rewrite.propagate.rules.base import Moves, Site, Transforms, no_shift, not_along, not_negative, rule, unary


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
