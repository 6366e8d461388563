"""Which channels of a layer carry anything, and the layer without the others."""

import math
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.precision import Precision
from bnfold.algebra.window import Taps, Window

_SAMPLE = 4  # rows and columns
_FAINT = 1e-4
_has_faint_channels: WeakKeyDictionary[Linear, bool] = WeakKeyDictionary()  # every sweep asks again


class Levels(NamedTuple):
    """For each channel, the value around which it lies, and how far it strays from that."""

    level: Array
    spread: Array

    def take(self, positions: Array) -> "Levels":
        return Levels(self.level[positions], self.spread[positions])

    def unsteady(self) -> "Levels":
        """The same channels once zeros are mixed in at the border."""
        return Levels(self.level, self.spread + np.abs(self.level))


def is_faint(magnitudes: Array) -> bool:
    """Whether some are so much smaller than others that they may not count."""
    return bool(magnitudes.min() <= _FAINT * magnitudes.max())


def has_faint_channels(layer: Linear) -> bool:
    """Whether some filter, or all the weights for some input, may be nearly zero. It looks at a few weights only."""
    if layer in _has_faint_channels:
        return _has_faint_channels[layer]
    weights, factor = layer.weights.read(), layer.factor()

    def peaks(kept: int, sampled: int) -> Array:
        """For each channel of one axis, over a few of the other. numpy reduces fastest along the first axes."""
        few, order = (*[slice(None)] * sampled, slice(_SAMPLE)), (sampled, *range(3, weights.ndim), 0, kept)
        sample = np.multiply(weights[few].transpose(order), factor[few].transpose(order), order="C")
        return np.asarray(np.abs(sample, out=sample).reshape(-1, math.prod(sample.shape[-2:])).max(axis=0))

    return _has_faint_channels.setdefault(layer, is_faint(peaks(1, 2)) or is_faint(peaks(2, 1)))


def gains(layer: Linear) -> Array:
    """The most that each output can change with each input, as [group, out, in]."""
    weights, taps = layer.weights.read(), math.prod(layer.window.kernel)
    sums = np.abs(weights, dtype=np.promote_types(weights.dtype, np.float32), order="C").reshape(-1, taps)
    sums = sums @ np.ones(taps, sums.dtype) if taps > 1 else sums  # many times as fast as a sum along short rows
    factor = np.abs(layer.factor())
    return np.asarray(sums.reshape(weights.shape[:3]) * factor.reshape(factor.shape[:3]))


def produced(layer: Linear, precision: Precision) -> Levels:
    """The output of a layer, knowing nothing of its input.

    Small weights may be meant for large numbers. So each input is taken to be large enough for its weights to matter.
    """
    gain = gains(layer)
    sizes = np.clip(1 / gain.max(axis=1), 1, precision.reach)
    return Levels(layer.bias, np.sqrt(np.einsum("goi,goi,gi->go", gain, gain, sizes**2)).ravel())


def passed_on(layer: Linear, levels: Levels) -> Levels:
    """The output of a layer for an input that is known."""
    spread = (levels.unsteady() if layer.window.is_padded else levels).spread.reshape(layer.groups, -1)
    level = layer.bias + replace(layer, window=_plain(layer.window)).response(levels.level)
    return Levels(level, np.einsum("goi,gi->go", gains(layer), spread).ravel())


class Needs(NamedTuple):
    """What a layer needs of each of its input channels."""

    variation: Array  # the channel itself
    level: Array  # its constant part, at least


def needs_of(layer: Linear, levels: Levels, precision: Precision) -> Needs:
    """A term does not count if all such terms together stay below the rounding of each sum that they are in."""
    gain, (level, spread) = gains(layer), (np.abs(part).reshape(layer.groups, -1) for part in levels)
    sums = np.einsum("goi,gi->go", gain, level + spread) + np.abs(layer.bias).reshape(layer.groups, -1)
    rounding = sums * float(np.finfo(precision.dtype).eps) / 2 / gain.shape[2]
    sensitivity = np.divide(gain, np.maximum(rounding, np.finfo(np.float64).tiny)[..., None], out=gain).max(axis=1)
    return Needs(np.ravel(sensitivity * spread > 1), np.ravel(sensitivity * level > 1))


def is_steady(levels: Levels, precision: Precision) -> Array:
    """Which channels are constant to their last digit."""
    return np.asarray(levels.spread <= np.abs(levels.level) * float(np.finfo(precision.dtype).eps) + precision.floor)


def without_constants(layer: Linear, removed: Array, carriers: Array) -> Linear:
    """The layer, making up for inputs that are about to go. Both arrays hold levels, and zero for other channels.

    A constant goes into the bias. Before padding it acts otherwise at the border, just as any other constant channel
    does. So there the `carriers`, which stay, take over its kernel, each in proportion to its level.
    """
    if not (layer.window.is_padded and removed.any()):
        return replace(layer, bias=layer.bias + layer.response(removed))
    removed, carriers = removed.reshape(layer.groups, -1), carriers.reshape(layer.groups, -1)
    shares = np.divide(
        carriers, (carriers**2).sum(axis=1, keepdims=True), np.zeros(carriers.shape), where=carriers != 0
    )

    def read() -> Array:
        weights = np.asarray(layer.weights.read() * layer.factor())
        kernels = np.einsum("goi...,gi->go...", weights, removed)
        groups, inputs = shares.nonzero()
        weights[groups, :, inputs] += np.einsum("n,no...->no...", shares[groups, inputs], kernels[groups])
        return weights

    return Linear(Weights(read, layer.weights.shape), layer.window, layer.bias)


def narrowed(layer: Linear, outputs: Array, inputs: Array) -> Linear:
    """The layer on the channels that are marked. Each group keeps as many as any other, or none at all."""
    rows, columns = outputs.reshape(layer.groups, -1), inputs.reshape(layer.groups, -1)
    groups = np.flatnonzero(rows.any(axis=1) & columns.any(axis=1))
    rows, columns = (marks[groups].nonzero()[1].reshape(groups.size, -1) for marks in (rows, columns))

    def read() -> Array:
        weights = layer.weights.read()
        if layer.groups == 1:  # several times as fast
            weights = weights if outputs.all() else weights.take(rows[0], 1)
            return weights if inputs.all() else weights.take(columns[0], 2)
        return np.asarray(weights[groups[:, None, None], rows[:, :, None], columns[:, None, :]])

    shape = (groups.size, rows.shape[1], columns.shape[1], *layer.window.kernel)
    in_scale, out_scale = (
        s if s.size == 1 else s[kept] for s, kept in [(layer.in_scale, inputs), (layer.out_scale, outputs)]
    )
    return Linear(Weights(read, shape), layer.window, layer.bias[outputs], in_scale, out_scale)


def spreading(layer: Linear, outputs: Array) -> Linear:
    """A 1x1 layer that puts the marked outputs back in their places, and gives each of the others its bias."""
    weights = np.zeros((1, outputs.size, int(outputs.sum()), *[1] * len(layer.window.axes)), np.float32)
    weights[0, outputs, np.arange(weights.shape[2])] = 1
    return Linear(Weights.of(weights), Window((Taps(),) * len(layer.window.axes)), np.where(outputs, 0, layer.bias))


def _plain(window: Window) -> Window:
    return Window(tuple(Taps(taps.number) for taps in window.axes))
