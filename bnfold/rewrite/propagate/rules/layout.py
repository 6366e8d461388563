"""Rules for data-movement operators, casts and Neg."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from bnfold.algebra.affine import Affine, Array, joined
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import fixed
from bnfold.graph.nodes import attribute, required
from bnfold.graph.operators import Tag, tagged
from bnfold.graph.ops.affine import SIGNS
from bnfold.graph.ops.settings import cuts_of, order_of, padding_of, sliced_axes
from bnfold.rewrite.propagate.rules.base import Moves, Site, Transforms, no_shift, not_along, rule, unary


@unary(*SIGNS)
def sign(site: Site, transform: Affine) -> Affine:
    if not (own := site.model.affine_of(site.node)):
        raise Blocked("is in training mode", Cause.TRAINING)
    return Affine(transform.scale, own.transform.scale * transform.shift)


@unary(*tagged(Tag.CAST))
def cast(site: Site, transform: Affine) -> Affine:
    site.model.precision(required(site.node))  # both sides must be floats
    return transform


@unary("Transpose")
def transpose(site: Site, transform: Affine) -> Affine:
    order = order_of(site.node, site.rank)
    return transform.rearranged(lambda part: part.transpose(order if site.forward else np.argsort(order)), site.rank)


@unary(*tagged(Tag.RESHAPE))
def reshape(site: Site, transform: Affine) -> Affine:
    if not transform.sizes:
        return transform
    old, new = site.input_shape, site.shape(site.node.outputs[0])
    return transform.reshaped(old, new) if site.forward else transform.reshaped(new, old)


@unary("DepthToSpace", "SpaceToDepth")
def depth_to_space(site: Site, transform: Affine) -> Affine:
    block = attribute(site.node, "blocksize") ** 2
    interleaved = attribute(site.node, "mode", "DCR") == "DCR"
    to_space = site.forward == (site.node.op_type == "DepthToSpace")
    if not (length := not_along(transform, [-2, -1]).sizes.get(-3)):
        return transform
    if to_space and length % block:
        raise Blocked("has channels that do not divide into its blocks")
    channels = np.arange(length // block if to_space else length)
    source = np.tile(channels, block) if interleaved else channels.repeat(block)
    if not to_space:
        return transform.take(source, -3)
    moved = transform.take(channels if interleaved else channels * block, -3)
    if not moved.take(source, -3).undoing(transform).is_identity:
        raise Blocked("spreads different channels over one image")
    return moved


def _divided(transform: Affine, bounds: Sequence[int], axis: int) -> Transforms:
    """The transform for each part of an axis that is not empty."""
    return {i: transform.take(slice(*ends), axis) for i, ends in enumerate(pairwise(bounds)) if ends[0] < ends[1]}


@rule("Concat")
def concat(site: Site, transforms: Transforms) -> Moves:
    node, analysis = site.node, site.model.analysis
    axis, first = site.axis(attribute(node, "axis")), next(iter(transforms.values()))
    is_uniform = all(
        axis not in transform.sizes and transform.undoing(first).is_identity for transform in transforms.values()
    )
    if is_uniform and not site.forward:
        return Moves(inputs=dict.fromkeys(range(len(node.inputs)), first))
    if is_uniform and len(transforms) == len(node.inputs):
        return Moves(outputs={0: first})
    if not (bounds := analysis.concat_bounds(node)):
        raise Blocked("joins parts of dynamic size", Cause.DYNAMIC)
    if site.forward:
        placed = [(slice(*bounds[index : index + 2]), transform) for index, transform in transforms.items()]
        return Moves(outputs={0: joined(placed, bounds[-1], axis, site.rank)})
    return Moves(inputs=_divided(first, bounds, axis))


def _select(site: Site, transform: Affine, axis: int, pick: Callable[[Array], Array]) -> Affine:
    """Cross a node that picks positions along an axis. Backward, the positions left out are left alone."""
    if axis not in transform.sizes:
        return transform
    if not isinstance(length := site.input_shape[axis], int):
        raise Blocked("selects channels from an axis of dynamic size", Cause.DYNAMIC)
    indices = pick(np.arange(length))
    if not indices.size or (not site.forward and len(set(indices.tolist())) < indices.size):
        raise Blocked("selects a channel twice, or none")
    return transform.take(indices, axis) if site.forward else joined([(indices, transform)], length, axis, site.rank)


@rule("Split")
def split(site: Site, transforms: Transforms) -> Moves:
    axis, outputs = site.axis(attribute(site.node, "axis", 0)), site.node.outputs
    ((index, transform),) = transforms.items()
    if site.forward and axis not in transform.sizes:
        return Moves(outputs=dict.fromkeys(range(len(outputs)), transform))
    if not (lengths := fixed(site.shape(value)[axis] for value in outputs)):
        raise Blocked("splits into parts of dynamic size", Cause.DYNAMIC)
    bounds = list(accumulate(lengths, initial=0))
    if site.forward:
        return Moves(outputs=_divided(transform, bounds, axis))
    return Moves(inputs={0: joined([(slice(*bounds[index : index + 2]), transform)], bounds[-1], axis, site.rank)})


@unary("Slice")
def slice_(site: Site, transform: Affine) -> Affine:
    if not transform.sizes or transform.sizes.keys().isdisjoint(sliced_axes(site.model.analysis, site.node)):
        return transform
    for axis, cut in cuts_of(site.model.analysis, site.node).items():
        transform = _select(site, transform, site.axis(axis), cut.of)
    return transform


@unary("Gather")
def gather(site: Site, transform: Affine) -> Affine:
    axis, index_rank = site.axis(attribute(site.node, "axis", 0)), len(site.shape(required(site.node, 1)))

    def pick(positions: Array) -> Array:
        return positions.take(np.asarray(site.constant(1)).ravel(), mode="wrap")

    if index_rank > 1:
        return not_along(transform, range(-site.rank - index_rank, axis + 1))
    if index_rank == 1:
        return _select(site, transform, axis, pick)
    if site.forward:
        return _select(site, transform, axis, pick).rearranged(lambda part: part.squeeze(axis), site.rank)
    return transform.rearranged(lambda part: np.expand_dims(part, axis), site.rank - 1)


@unary("Pad")
def pad(site: Site, transform: Affine) -> Affine:
    padding = padding_of(site.model.analysis, site.node)
    padded = [
        site.axis(axis) for axis, amounts in enumerate(zip(padding.before, padding.after, strict=True)) if any(amounts)
    ]
    if padded and padding.fill:
        raise Blocked("fills in a constant")
    if padded and padding.fill == 0:
        no_shift(transform, "pads with zeros, so a shift would be wrong at the border")
    return not_along(transform, padded)
