"""Merging sequential or parallel layers into one."""

import math
from collections.abc import Sequence

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.window import Taps, Window


def averaging(channels: int, window: Window) -> Linear:
    """An average pool as a layer."""
    weights = np.broadcast_to(1 / math.prod(window.kernel), (channels, 1, 1, *window.kernel))
    return Linear(Weights.of(weights), window, np.zeros(channels))


def identity(channels: int, spatial_rank: int) -> Linear:
    return averaging(channels, Window((Taps(),) * spatial_rank))


def chained(first: Linear, second: Linear) -> Linear:
    """Two layers in a row."""
    window = first.window.then(second.window)
    if window is None or first.outputs != second.inputs:
        raise Blocked("does not combine with the layer before it")
    groups = math.gcd(first.groups, second.groups)

    def read() -> Array:
        late, early = regrouped(second, groups), regrouped(first, groups)
        weights = np.zeros(shape)
        for tap in np.ndindex(second.window.kernel):  # each places the first kernel somewhere in the joined one
            axes = zip(first.window.axes, second.window.axes, window.axes, tap, strict=True)
            place = (a._replace(before=wide.before - i * a.stride * b.dilation).within(wide) for a, b, wide, i in axes)
            part = late[:, :, :, *tap] @ early.reshape(*early.shape[:2], -1)
            weights[:, :, :, *place] += part.reshape(*shape[:3], *first.window.kernel)
        return weights

    shape = (groups, second.outputs // groups, first.inputs // groups, *window.kernel)
    return Linear(Weights(read, shape), window, second.bias + second.response(first.bias))


def total(layers: Sequence[Linear], window: Window) -> Linear:
    """The sum of layers on one input, in a window that includes all of theirs."""
    groups = math.gcd(*(layer.groups for layer in layers))
    shape = (groups, layers[0].outputs // groups, layers[0].inputs // groups, *window.kernel)

    def read() -> Array:
        weights = np.zeros(shape)
        for layer in layers:
            place = (taps.within(wide) for taps, wide in zip(layer.window.axes, window.axes, strict=True))
            blocks = _diagonal(weights, layer.groups // groups)[:, :, :, :, *place]
            blocks += layer.scaled_weights().reshape(blocks.shape)
        return weights

    return Linear(Weights(read, shape), window, np.sum([layer.bias for layer in layers], axis=0))


def regrouped(layer: Linear, groups: int) -> Array:
    """The weights in float64, spread block-diagonally over `groups`, which divides their own number."""
    weights = layer.scaled_weights()
    if groups == layer.groups:
        return weights
    spread = np.zeros((groups, layer.outputs // groups, layer.inputs // groups, *layer.window.kernel))
    blocks = _diagonal(spread, layer.groups // groups)
    blocks[...] = weights.reshape(blocks.shape)
    return spread


def _diagonal(weights: Array, blocks: int) -> Array:
    """A view [group, block, out, in, *kernel] of what a layer with `blocks` times as many groups would hold."""
    groups, outputs, inputs, *kernel = weights.shape
    divided = weights.reshape(groups, blocks, outputs // blocks, blocks, inputs // blocks, *kernel)
    return np.asarray(np.einsum("gbobi...->gboi...", divided))
