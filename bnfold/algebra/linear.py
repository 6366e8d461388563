"""Conv, ConvTranspose, Gemm and MatMul seen one way, and the algebra on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.window import Taps, Window


@dataclass(frozen=True, eq=False)
class Weights:
    """An array [group, out, in, *kernel], read only when needed, so that a model need not fit in memory."""

    read: Callable[[], Array]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> Weights:
        return cls(lambda: array, array.shape)

    @cached_property
    def peaks(self) -> Array:
        """The largest magnitude for each output channel."""
        array = self.read()
        return np.ravel(np.abs(array).max(axis=tuple(range(2, array.ndim)))).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Linear:
    """`out_scale * weights(in_scale * x) + bias`. The scales stay apart, so that the weights are rounded once."""

    weights: Weights
    window: Window
    bias: Array
    in_scale: Array = field(default_factory=lambda: np.ones(1))
    out_scale: Array = field(default_factory=lambda: np.ones(1))

    @property
    def groups(self) -> int:
        return self.weights.shape[0]

    @property
    def outputs(self) -> int:
        return self.groups * self.weights.shape[1]

    @property
    def inputs(self) -> int:
        return self.groups * self.weights.shape[2]

    @property
    def axis(self) -> int:
        """The channel axis of both input and output."""
        return -1 - len(self.window.axes)

    @property
    def cost(self) -> int:
        """Multiplications for each output position."""
        return math.prod(self.weights.shape)

    def factor(self) -> Array:
        """Both scales in one array that broadcasts against the weights."""
        tail = (1,) * len(self.window.axes)
        out_scale = self.out_scale.reshape(min(self.groups, self.out_scale.size), -1, 1, *tail)
        return out_scale * self.in_scale.reshape(min(self.groups, self.in_scale.size), 1, -1, *tail)

    def after(self, step: Affine) -> Linear:
        """This layer, followed by a map."""
        scale, shift = step.channels(self.axis, self.outputs)
        return replace(self, out_scale=self.out_scale * scale, bias=self.bias * scale + shift)

    def before(self, step: Affine) -> Linear:
        """A map, followed by this layer."""
        scale, shift = step.channels(self.axis, self.inputs)
        return replace(self, in_scale=self.in_scale * scale, bias=self.bias + self._response(shift))

    def _response(self, level: Array) -> Array | float:
        """What the weights make of an input that is constant in each channel."""
        if not level.any():
            return 0.0
        if self.window.transposed:
            raise Blocked("reaches each output with other taps, so a shift would not become a bias")
        if self.window.is_padded:
            raise Blocked("pads its input with zeros, so a shift would be wrong at the border")
        level = np.broadcast_to(level * self.in_scale, self.inputs).reshape(self.groups, -1)
        weights = self.weights.read().reshape(*self.weights.shape[:3], -1)
        return np.asarray(self.out_scale * np.einsum("goik,gi->go", weights, level).ravel())

    def then(self, second: Linear) -> Linear:
        """Two layers in a row, as one."""
        window = self.window.then(second.window)
        if window is None or self.outputs != second.inputs:
            raise Blocked("does not combine with the layer before it")
        groups = math.gcd(self.groups, second.groups)

        def read() -> Array:
            # One of the two kernels has a single tap, and broadcasts.
            return np.asarray(
                np.einsum("gom...,gmi...->goi...", second.exact(groups), self.exact(groups), optimize=True)
            )

        shape = (groups, second.outputs // groups, self.inputs // groups, *window.kernel)
        return Linear(Weights(read, shape), window, second.bias + second._response(self.bias))

    def exact(self, groups: int) -> Array:
        """The weights in float64, spread block-diagonally over `groups`, which divides their own number."""
        weights = np.asarray(self.weights.read() * self.factor())
        if groups == self.groups:
            return weights
        blocks, (_, outputs, inputs, *kernel) = self.groups // groups, weights.shape
        spread = np.zeros((groups, blocks, outputs, blocks, inputs, *kernel))
        diagonal = np.arange(blocks)
        spread[:, diagonal, :, diagonal] = weights.reshape(groups, blocks, outputs, inputs, *kernel).swapaxes(0, 1)
        return spread.reshape(groups, blocks * outputs, blocks * inputs, *kernel)


def averaging(channels: int, window: Window) -> Linear:
    """An average pool as a layer."""
    weights = np.broadcast_to(1 / math.prod(window.kernel), (channels, 1, 1, *window.kernel))
    return Linear(Weights.of(weights), window, np.zeros(channels))


def identity(channels: int, spatial_rank: int) -> Linear:
    return averaging(channels, Window((Taps(),) * spatial_rank))


def total(layers: Sequence[Linear], window: Window) -> Linear:
    """The sum of layers on one input, in a window that includes all of theirs."""
    groups = math.gcd(*(layer.groups for layer in layers))
    shape = (groups, layers[0].outputs // groups, layers[0].inputs // groups, *window.kernel)

    def read() -> Array:
        weights = np.zeros(shape)
        for layer in layers:
            place = (taps.within(wide) for taps, wide in zip(layer.window.axes, window.axes, strict=True))
            weights[:, :, :, *place] += layer.exact(groups)
        return weights

    return Linear(Weights(read, shape), window, np.sum([layer.bias for layer in layers], axis=0))
