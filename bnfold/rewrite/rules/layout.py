"""Operators that only move numbers around."""

from collections.abc import Callable
from operator import itemgetter

import numpy as np

from bnfold.algebra.affine import IDENTITY, Affine, Array, joined
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.dims import fixed
from bnfold.graph.constants import RESHAPES, slices
from bnfold.graph.nodes import attribute, attributes_of, required
from bnfold.graph.ops.pad import padding_of
from bnfold.rewrite.rules.base import Maps, Moves, Site, no_shift, not_along, rule, unary


@unary("Identity")
def identity(site: Site, step: Affine) -> Affine:
    return step


@unary("Neg")
def negate(site: Site, step: Affine) -> Affine:
    return Affine(step.scale, -step.shift)


@unary("Dropout")
def dropout(site: Site, step: Affine) -> Affine:
    if site.constant(2):
        raise Blocked("is in training mode")
    return step


@unary("Cast", "CastLike")
def cast(site: Site, step: Affine) -> Affine:
    old, new = map(site.network.precision, (required(site.node), site.node.outputs[0]))
    if old is not new:  # the narrower type comes to hold numbers of a range that is not known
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


@unary("DepthToSpace")
def depth_to_space(site: Site, step: Affine) -> Affine:
    block = attribute(site.node, "blocksize") ** 2
    interleaved = attribute(site.node, "mode", "DCR") == "DCR"
    if not (sizes := not_along(step, [-4, -2, -1]).sizes):
        return step
    channels = np.arange(sizes[-3] // block if site.forward else sizes[-3])
    source = np.tile(channels, block) if interleaved else channels.repeat(block)
    if not site.forward:
        return step.take(source, -3, 4)
    moved = step.take(channels if interleaved else channels * block, -3, 4)
    if not moved.take(source, -3, 4).undoing(step).is_identity:
        raise Blocked("spreads different channels over one image")
    return moved


def _positions(lengths: tuple[int, ...]) -> list[Array]:
    """Where each part lies on the axis that they share."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


@rule("Concat")
def concat(site: Site, maps: Maps) -> Moves:
    axis, inputs = site.axis(attribute(site.node, "axis")), range(len(site.node.inputs))
    if not site.forward and axis not in maps[0].sizes:
        return Moves(inputs=dict.fromkeys(inputs, maps[0]))
    steps = [maps.get(index, IDENTITY) for index in inputs]
    if site.forward and all(axis not in step.sizes and step.undoing(steps[0]).is_identity for step in steps):
        return Moves(outputs={0: steps[0]})
    if not (lengths := fixed(site.shape(value)[axis] for value in site.node.inputs if value)):
        raise Blocked("joins parts of open size")
    if site.forward:
        return Moves(outputs={0: joined(steps, lengths, axis, site.rank)})
    parts = _positions(lengths)
    return Moves(inputs={i: maps[0].take(part, axis, site.rank) for i, part in enumerate(parts) if part.size})


def _select(site: Site, step: Affine, axis: int, pick: Callable[[Array], Array]) -> Affine:
    """Cross a node that picks positions along an axis. Backward, the positions left out are left alone."""
    if axis not in step.sizes:
        return step
    if not isinstance(length := site.input_shape[axis], int):
        raise Blocked("selects channels from an axis of open size")
    indices = pick(np.arange(length))
    if not indices.size or (not site.forward and len(set(indices.tolist())) < indices.size):
        raise Blocked("selects a channel twice, or none")
    return step.take(indices, axis, site.rank) if site.forward else step.spread(indices, axis, length, site.rank)


@rule("Split")
def split(site: Site, maps: Maps) -> Moves:
    axis, outputs = site.axis(attribute(site.node, "axis", 0)), site.node.outputs
    ((index, step),) = maps.items()
    if site.forward and axis not in step.sizes:
        return Moves(outputs=dict.fromkeys(range(len(outputs)), step))
    if not (lengths := fixed(site.shape(value)[axis] for value in outputs)):
        raise Blocked("splits into parts of open size")
    parts = _positions(lengths)
    if site.forward:
        return Moves(outputs={i: step.take(part, axis, site.rank) for i, part in enumerate(parts) if part.size})
    return Moves(inputs={0: step.spread(parts[index], axis, sum(lengths), site.rank)})


@unary("Slice")
def slice_(site: Site, step: Affine) -> Affine:
    axes = site.constant(3)
    if not step.sizes or (axes is not None and step.sizes.keys().isdisjoint(map(site.axis, axes.ravel().tolist()))):
        return step
    settings = attributes_of(site.node)
    for axis, part in slices(settings, *map(site.constant, range(1, len(site.node.inputs)))).items():
        step = _select(site, step, site.axis(axis), itemgetter(part))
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
    padding = padding_of(site.network.analysis, site.node)
    padded = [
        site.axis(axis) for axis, amounts in enumerate(zip(padding.before, padding.after, strict=True)) if any(amounts)
    ]
    if padded and padding.fill:
        raise Blocked("fills in a constant")
    if padded and padding.fill == 0:
        no_shift(step, "pads with zeros, so a shift would be wrong at the border")
    return not_along(step, padded)
