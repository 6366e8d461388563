"""The quantization step of each channel, chosen for the least noise in a model's outputs.

Tensors that are added, pooled or concatenated must agree on how large each channel's step is beside the others'. So a
step is `scale[grid] * relative[group]`. A *group* is a set of channels that flow into each other, and its relative step
is folded into weights. A *grid* is a scale and a zero point, which the file holds, and several tensors may share one.

Three kinds of noise pull on a step. Rounding wants it small and clipping wants it large. The weights that read the
channel are multiplied by it, and want to stay as large as their neighbors.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array, median
from bnfold.algebra.linear import Linear
from bnfold.algebra.statistics import Statistics, Tail

UINT8_MAX = 255
_NORM = 8  # a row of weights has its step set by its maximum, and this p-norm is a smooth stand-in for that
# Weights add more noise than their step suggests: `rounding.py` limits their range, and their errors repeat everywhere.
_WEIGHT_NOISE = 2.0
_OCTAVES = (2, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.1)  # how far each round of the search looks
_TRIALS = np.array([0, -0.25, 0.25, -0.5, 0.5, -1, 1])[:, None]  # of equal results the first is taken


class Activation(NamedTuple):
    """A tensor to be quantized."""

    statistics: Statistics
    sensitivity: Array  # the outputs' noise, for white noise of variance 1 in each channel
    groups: Array
    grid: int
    ceiling: float = math.inf  # saturation stands in for a Clip here, so the range must end there or before


class Reader(NamedTuple):
    """An int8 layer that reads one of the activations. Its arrays are [group, output, input], or broadcast to that."""

    activation: int
    peaks: Array  # the largest weight over the kernel
    sensitivity: Array  # that of its outputs, times the number of taps

    @classmethod
    def of(cls, activation: int, layer: Linear, sensitivity: Array) -> "Reader":
        shape, taps = layer.weights.shape[:3], math.prod(layer.window.kernel)
        weights = abs(layer.scaled_weights(np.float32))
        peaks = np.maximum.reduce(np.ascontiguousarray(np.moveaxis(weights.reshape(*shape, taps), -1, 0)))
        return cls(activation, peaks, taps * sensitivity.reshape(*shape[:2], 1))


class Steps(NamedTuple):
    relative: Array  # for each group
    scales: Array  # for each grid
    zero_points: Array
    activation_noise: Array
    weight_noise: Array  # for each reader

    @property
    def noise(self) -> float:
        return float(self.activation_noise.sum() + self.weight_noise.sum())


def choose_steps(activations: Sequence[Activation], readers: Sequence[Reader]) -> Steps:
    """By coordinate descent: each round tries a few values for all relative steps, then scales, then zero points."""
    noise = _Noise(activations, readers)
    groups, grids = noise.groups, noise.grids
    zeros = noise.balanced_zero_points()
    relative, scales = _factorized(noise.needed_steps(zeros[grids]), groups, grids)
    for octaves in _OCTAVES:
        factors = 2.0 ** (octaves * _TRIALS)
        noise.linearize(relative[groups] * scales[grids])
        trials = np.minimum(relative * factors, _least(noise.largest_steps / scales[grids], groups))
        relative = _best(trials, groups, lambda each: noise.at(each * scales[grids], zeros[grids]))  # noqa: B023
        noise.linearize(relative[groups] * scales[grids])
        trials = np.minimum(scales * factors, _least(noise.largest_steps / relative[groups], grids))
        scales = _best(trials, grids, lambda each: noise.at(relative[groups] * each, zeros[grids]))  # noqa: B023
        trials = np.where(zeros > 0, np.clip(zeros + np.rint(16 * octaves * _TRIALS), 1, UINT8_MAX - 1), 0)
        zeros = _best(trials, grids, lambda each: noise.at(relative[groups] * scales[grids], each))  # noqa: B023
    steps, typical = relative[groups] * scales[grids], median(relative)
    return Steps(relative / typical, scales * typical, zeros, *noise.by_source(steps, zeros[grids]))


class _Noise:
    """The outputs' noise as a function of the steps. The channels of all activations lie end to end in each array."""

    def __init__(self, activations: Sequence[Activation], readers: Sequence[Reader]) -> None:
        def joined(part: Callable[[Activation], Array | float]) -> Array:
            return np.concatenate([np.broadcast_to(part(each), each.groups.shape) for each in activations])

        self.groups, self.grids = joined(lambda each: each.groups), joined(lambda each: each.grid)
        self.largest_steps = joined(lambda each: each.ceiling / UINT8_MAX)
        self._starts = np.cumsum([0, *(each.groups.size for each in activations)])
        self._variance = joined(lambda each: each.statistics.variance)
        self._rounding = joined(lambda each: each.sensitivity * each.statistics.nonzero / 12)  # zeros are exact
        # Values near a peak are clipped with it, and the more so in a large image.
        self._clipping = joined(lambda each: each.sensitivity / math.sqrt(each.statistics.positions))
        self._above = Tail(*np.concatenate([_with_margin(each) for each in activations], axis=1))
        self._below = Tail(*np.concatenate([each.statistics.below for each in activations], axis=1))
        self._readers = [_WeightNoise(each, slice(*self._starts[each.activation :][:2])) for each in readers]

    def needed_steps(self, zeros: Array) -> Array:
        """The smallest steps that clip next to nothing."""
        steps = np.maximum(self._above.reach / (UINT8_MAX - zeros), self._below.reach / np.maximum(zeros, 1e-9))
        return np.asarray(np.clip(steps, 1e-20, self.largest_steps))

    def balanced_zero_points(self) -> Array:
        is_signed = np.bincount(self.grids, self._below.spread) > 0
        trials = np.array([2, 4, 8, *range(16, UINT8_MAX, 16)])[:, None] * is_signed

        def noise(zeros: Array) -> Array:
            return np.asarray(self._rounding * self.needed_steps(zeros) ** 2)

        return _best(trials, self.grids, noise)

    def linearize(self, steps: Array) -> None:
        """Approximate the weights' noise near these steps by one term for each step, so each can be chosen alone."""
        self._around, self._slopes = steps, np.zeros((2, steps.size))
        for reader in self._readers:
            self._slopes[:, reader.channels] += reader.shares(steps, self._variance)

    def at(self, steps: Array, zeros: Array) -> Array:
        growth = steps / self._around
        in_weights = self._slopes[0] * growth**_NORM * 2 / _NORM + self._slopes[1] / growth**2
        return np.asarray(self._in_activations(steps, zeros) + in_weights)

    def by_source(self, steps: Array, zeros: Array) -> tuple[Array, Array]:
        in_weights = [reader.shares(steps, self._variance)[1].sum() for reader in self._readers]
        return np.add.reduceat(self._in_activations(steps, zeros), self._starts[:-1]), np.array(in_weights)

    def _in_activations(self, steps: Array, zeros: Array) -> Array:
        above = self._above.clipped(steps * (UINT8_MAX - zeros)) * (steps < 0.999 * self.largest_steps)
        return np.asarray(self._rounding * steps**2 + self._clipping * (above + self._below.clipped(steps * zeros)))


class _WeightNoise:
    """A row's step follows its largest weight, and its rounding errors are multiplied by all of its inputs."""

    def __init__(self, reader: Reader, channels: slice) -> None:
        self.channels = channels
        largest = np.maximum(reader.peaks.max(-1, keepdims=True), 1e-30, dtype=np.float64)
        self._powers = (reader.peaks / largest) ** _NORM
        self._importance = _WEIGHT_NOISE * reader.sensitivity * (largest / 127) ** 2 / 12

    def shares(self, steps: Array, variance: Array) -> Array:
        """The noise, divided among the channels in two ways: by their part in the rows' steps, and in the inputs."""
        shape = (len(self._powers), -1, 1)
        steps = steps[self.channels].reshape(shape)
        inputs, powers = variance[self.channels].reshape(shape) / steps**2, steps**_NORM
        norms = np.maximum(self._powers @ powers, 1e-250)
        rows = self._importance * norms ** (2 / _NORM)
        by_step = self._powers.mT @ (rows / norms) * powers * inputs.sum(1, keepdims=True)
        return np.stack([by_step.ravel(), (inputs * rows.sum(1, keepdims=True)).ravel()])


def _with_margin(activation: Activation) -> Tail:
    """A channel that was silent in calibration may yet fire, so it gets some range. A sensitive one gets less."""
    tail, sensitivity = activation.statistics.above, activation.sensitivity
    typical = median(tail.reach) or tail.reach.max()
    margin = 0.02 * typical * np.sqrt(np.minimum(median(sensitivity) / sensitivity, 1))
    return tail._replace(spread=np.where(tail.threshold > 0, tail.spread, np.maximum(tail.spread, margin)))


def _factorized(steps: Array, groups: Array, grids: Array) -> tuple[Array, Array]:
    """Relative steps and scales whose products are no smaller than `steps`, and on average little larger."""
    logs, is_live = np.log(steps), steps > 1e-20

    def means(values: Array, index: Array) -> Array:
        return np.bincount(index, values * is_live) / np.maximum(np.bincount(index, is_live), 1)

    scales = means(logs, grids)
    for _ in range(3):
        scales = means(logs - means(logs - scales[grids], groups)[groups], grids)
    relative = -_least(scales[grids] - logs, groups)
    return np.exp(np.maximum(relative, -12)), np.exp(scales)


def _least(values: Array, index: Array) -> Array:
    least = np.full(index.max() + 1, np.inf)
    np.minimum.at(least, index, values)
    return least


def _best(trials: Array, index: Array, noise: Callable[[Array], Array]) -> Array:
    """For each column of `trials`, the one with the least noise in all the channels that `index` gives to it."""
    totals = [np.bincount(index, row) for row in noise(trials[:, index])]
    return np.asarray(trials[np.argmin(totals, axis=0), np.arange(trials.shape[1])])
