"""Operators that only move numbers around."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from bnfold.algebra.affine import Affine, Array, joined
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import fixed
from bnfold.graph.nodes import RESHAPES, attribute, required
from bnfold.graph.ops.maps import SIGNS
from bnfold.graph.ops.pad import padding_of
from bnfold.graph.ops.slices import cuts
from bnfold.rewrite.passes.fold_maps.rules.base import Maps, Moves, Site, no_shift, not_along, rule, unary


@unary(*SIGNS)
def sign(site: Site, step: Affine) -> Affine:
    if not (own := site.model.map_of(site.node)):
        raise Blocked("is in training mode", Cause.TRAINING)
    return Affine(step.scale, own.map.scale * step.shift)


@unary("Cast", "CastLike")
def cast(site: Site, step: Affine) -> Affine:
    old, new = map(site.model.precision, (required(site.node), site.node.outputs[0]))
    if old is not new:  # the narrower type comes to hold numbers of a range that is not known
        with site.if_exact():
            min(old, new, key=lambda precision: precision.dtype.itemsize).check_inverse(step, 1.0)
    return step


@unary("Transpose")
def transpose(site: Site, step: Affine) -> Affine:
    order = attribute(site.node, "perm") or range(site.rank)[::-1]
    return step.rearranged(lambda part: part.transpose(order if site.forward else np.argsort(order)), site.rank)


@unary(*RESHAPES)
def reshape(site: Site, step: Affine) -> Affine:
    if not step.sizes:
        return step
    old, new = site.input_shape, site.shape(site.node.outputs[0])
    return step.reshaped(old, new) if site.forward else step.reshaped(new, old)


@unary("DepthToSpace", "SpaceToDepth")
def depth_to_space(site: Site, step: Affine) -> Affine:
    block = attribute(site.node, "blocksize") ** 2
    interleaved = attribute(site.node, "mode", "DCR") == "DCR"
    to_space = site.forward == (site.node.op_type == "DepthToSpace")
    if not (length := not_along(step, [-2, -1]).sizes.get(-3)):
        return step
    if to_space and length % block:
        raise Blocked("has channels that do not divide into its blocks")
    channels = np.arange(length // block if to_space else length)
    source = np.tile(channels, block) if interleaved else channels.repeat(block)
    if not to_space:
        return step.take(source, -3)
    moved = step.take(channels if interleaved else channels * block, -3)
    if not moved.take(source, -3).undoing(step).is_identity:
        raise Blocked("spreads different channels over one image")
    return moved


def _divided(step: Affine, bounds: Sequence[int], axis: int) -> Maps:
    """The map for each part of an axis that is not empty."""
    return {i: step.take(slice(*ends), axis) for i, ends in enumerate(pairwise(bounds)) if ends[0] < ends[1]}


@rule("Concat")
def concat(site: Site, maps: Maps) -> Moves:
    node, analysis = site.node, site.model.analysis
    axis, first = site.axis(attribute(node, "axis")), next(iter(maps.values()))
    is_uniform = all(axis not in step.sizes and step.undoing(first).is_identity for step in maps.values())
    if is_uniform and not site.forward:
        return Moves(inputs=dict.fromkeys(range(len(node.inputs)), first))
    if is_uniform and len(maps) == len(node.inputs):
        return Moves(outputs={0: first})
    if not (bounds := analysis.concat_bounds(node)):
        raise Blocked("joins parts of open size", Cause.DYNAMIC)
    if site.forward:
        placed = [(slice(*bounds[index : index + 2]), step) for index, step in maps.items()]
        return Moves(outputs={0: joined(placed, bounds[-1], axis, site.rank)})
    return Moves(inputs=_divided(first, bounds, axis))


def _select(site: Site, step: Affine, axis: int, pick: Callable[[Array], Array]) -> Affine:
    """Cross a node that picks positions along an axis. Backward, the positions left out are left alone."""
    if axis not in step.sizes:
        return step
    if not isinstance(length := site.input_shape[axis], int):
        raise Blocked("selects channels from an axis of open size", Cause.DYNAMIC)
    indices = pick(np.arange(length))
    if not indices.size or (not site.forward and len(set(indices.tolist())) < indices.size):
        raise Blocked("selects a channel twice, or none")
    return step.take(indices, axis) if site.forward else joined([(indices, step)], length, axis, site.rank)


@rule("Split")
def split(site: Site, maps: Maps) -> Moves:
    axis, outputs = site.axis(attribute(site.node, "axis", 0)), site.node.outputs
    ((index, step),) = maps.items()
    if site.forward and axis not in step.sizes:
        return Moves(outputs=dict.fromkeys(range(len(outputs)), step))
    if not (lengths := fixed(site.shape(value)[axis] for value in outputs)):
        raise Blocked("splits into parts of open size", Cause.DYNAMIC)
    bounds = list(accumulate(lengths, initial=0))
    if site.forward:
        return Moves(outputs=_divided(step, bounds, axis))
    return Moves(inputs={0: joined([(slice(*bounds[index : index + 2]), step)], bounds[-1], axis, site.rank)})


@unary("Slice")
def slice_(site: Site, step: Affine) -> Affine:
    axes = site.constant(3)
    if not step.sizes or (axes is not None and step.sizes.keys().isdisjoint(map(site.axis, axes.ravel().tolist()))):
        return step
    for axis, cut in cuts(site.node, [site.constant(index) for index in range(1, 5)]).items():
        step = _select(site, step, site.axis(axis), cut.of)
    return step


@unary("Gather")
def gather(site: Site, step: Affine) -> Affine:
    axis, index_rank = site.axis(attribute(site.node, "axis", 0)), len(site.shape(required(site.node, 1)))

    def pick(positions: Array) -> Array:
        return positions.take(np.asarray(site.constant(1)).ravel(), mode="wrap")

    if index_rank > 1:
        return not_along(step, range(-site.rank - index_rank, axis + 1))
    if index_rank == 1:
        return _select(site, step, axis, pick)
    if site.forward:
        return _select(site, step, axis, pick).rearranged(lambda part: part.squeeze(axis), site.rank)
    return step.rearranged(lambda part: np.expand_dims(part, axis), site.rank - 1)


@unary("Pad")
def pad(site: Site, step: Affine) -> Affine:
    padding = padding_of(site.model.analysis, site.node)
    padded = [
        site.axis(axis) for axis, amounts in enumerate(zip(padding.before, padding.after, strict=True)) if any(amounts)
    ]
    if padded and padding.fill:
        raise Blocked("fills in a constant")
    if padded and padding.fill == 0:
        no_shift(step, "pads with zeros, so a shift would be wrong at the border")
    return not_along(step, padded)
