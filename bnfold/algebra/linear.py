"""One representation for Conv, ConvTranspose, Gemm and MatMul, and the algebra on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.window import Window

_ZERO, _ONE = np.broadcast_to(0.0, 1), np.broadcast_to(1.0, 1)  # read-only
_BLOCK = 2**17  # weights that are worked on at a time, so that the temporary arrays stay in the CPU's cache


@dataclass(frozen=True, eq=False)
class Weights:
    """An array [group, out, in, *kernel], read only when needed, so that a model need not fit in memory."""

    read: Callable[[], Array]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> Weights:
        return cls(lambda: array, array.shape)

    def for_each_filter(self, reduce: Callable[[Array], Array]) -> Array:
        """One number for each output channel. `reduce` takes [group, some outputs, in, taps] to its first two axes."""
        array = self.read().reshape(*self.shape[:3], -1)
        step = self.shape[1] if array.strides[1] < array.strides[2] else -(-_BLOCK * self.shape[1] // array.size)
        return np.concatenate([reduce(array[:, o : o + step]) for o in range(0, self.shape[1], step)], 1).ravel()

    @cached_property
    def peaks(self) -> Array:
        """The largest magnitude for each output channel."""
        return self.for_each_filter(_peaks).astype(np.float64)


def _peaks(filters: Array) -> Array:
    if filters.strides[1] < filters.strides[2]:  # stored with the input axis outermost; short runs are slow to reduce
        filters = np.stack([filters.max(2), filters.min(2)], 2)
    # The bits of magnitudes sort as their values do, with NaN last, and integers are compared faster.
    bits = np.abs(filters).ravel().view(f"i{filters.itemsize}")
    peaks = np.maximum.reduceat(bits, np.arange(0, bits.size, math.prod(filters.shape[2:])))
    return peaks.view(filters.dtype).reshape(filters.shape[:2])


@dataclass(frozen=True, eq=False)
class Linear:
    """`out_scale * weights(in_scale * x) + bias`. The scales stay apart, so that the weights are rounded once."""

    weights: Weights
    window: Window
    bias: Array
    in_scale: Array = field(default_factory=_ONE.view)
    out_scale: Array = field(default_factory=_ONE.view)
    in_shift: Array = field(default_factory=_ZERO.view)  # absorbed on the input, and included in the bias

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

    def scaled_weights(self, dtype: type[np.floating] = np.float64) -> Array:
        """A new array of the weights, with both scales applied."""
        return np.asarray(np.multiply(self.weights.read(), self.factor(), dtype=dtype))

    def has_scales_of(self, other: Linear) -> bool:
        return not ((self.out_scale != other.out_scale).any() or (self.in_scale != other.in_scale).any())

    def after(self, transform: Affine) -> Linear:
        """This layer, followed by a transform."""
        scale, shift = transform.channels(self.axis, self.outputs)
        bias = self.bias * scale + shift
        return Linear(self.weights, self.window, bias, self.in_scale, self.out_scale * scale, self.in_shift)

    def before(self, transform: Affine) -> Linear:
        """A transform, followed by this layer."""
        scale, shift = transform.channels(self.axis, self.inputs)
        in_scale, in_shift = self.in_scale * scale, self.in_scale * shift + self.in_shift
        return Linear(self.weights, self.window, self.bias + self.response(shift), in_scale, self.out_scale, in_shift)

    def cancelled(self, harmless: float) -> float:
        """The largest size of the terms that arise from `in_shift` and cancel against the bias of an output.

        An upper bound is returned if that is no more than `harmless`, as it takes no pass over the weights.
        """
        shifts, scale = np.full(self.inputs, self.in_shift**2).reshape(self.groups, -1), abs(self.out_scale)
        bound = (scale * self.weights.peaks).max() * math.sqrt(shifts.sum(1).max() * math.prod(self.window.kernel))
        if bound <= harmless:
            return float(bound)
        sums = self.weights.for_each_filter(lambda each: _weighted_sums(np.square(each, dtype=np.float32), shifts))
        return float((scale * np.sqrt(sums)).max())

    def response(self, level: Array) -> Array | float:
        """The output, without the bias, for an input that is constant in each channel."""
        if not level.any():
            return 0.0
        if self.window.transposed:
            raise Blocked("adds up more inputs at some positions than at others, so a shift would not become a bias")
        if self.window.is_padded:
            raise Blocked("pads its input with zeros, so a shift would be wrong at the border")
        level = np.full(self.inputs, level * self.in_scale).reshape(self.groups, -1)
        return np.asarray(self.out_scale * self.weights.for_each_filter(lambda each: _weighted_sums(each, level)))


def _weighted_sums(filters: Array, factors: Array) -> Array:
    """With a factor for each [group, in]. A matrix product would wake BLAS's threads, which then keep a core busy."""
    return np.asarray(
        np.einsum("goi,gi->go", filters.reshape(*filters.shape[:2], -1), factors.repeat(filters.shape[3], 1))
    )
