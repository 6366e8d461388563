"""A layer in integers: int8 weights with a step for each output channel, and an int32 bias."""

from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.algebra.linear import Linear

_LARGEST_WEIGHT = 127
# Without VNNI, x86 adds the products of two neighboring weights in 16 bits, and 255 * 128 is the most that fits.
_LARGEST_PAIR = 128
_LARGEST_BIAS = 2**30  # which leaves half of int32 for the sum of the products
_CORRELATION = 0.8  # of neighboring positions in a channel


class Rounded(NamedTuple):
    weights: Array  # int8, as [output, input of its group, *kernel]
    steps: Array  # float32, one for each output
    bias: Array  # int32, in multiples of the input's step times the weights'


def rounded(layer: Linear, input_step: float, input_mean: Array) -> Rounded:
    """The bias makes up for what the rounding of the weights does to the mean of each output."""
    groups, outputs, inputs, *kernel = layer.weights.shape
    weights = layer.scaled_weights(np.float32)
    # The order in which runtimes multiply: tap by tap, and within a tap channel by channel.
    rows = np.moveaxis(weights, 2, -1).reshape(layer.outputs, -1)
    is_depthwise = layer.groups == layer.inputs == layer.outputs > 1  # these kernels add in 32 bits
    pairings = [] if is_depthwise else _pairings(rows.shape[1], inputs)

    steps = abs(rows).max(1) / _LARGEST_WEIGHT
    for firsts in pairings:
        steps = np.maximum(steps, abs(rows[:, firsts] + rows[:, firsts + 1]).max(1, initial=0) / _LARGEST_PAIR)
    steps = np.maximum(steps, abs(layer.bias) / (input_step * _LARGEST_BIAS))
    steps = np.where(steps > 1e-25, steps, 1e-6).astype(np.float32)
    exact = rows / steps[:, None]
    codes = _with_error_feedback(exact.reshape(layer.outputs, -1, inputs), kernel).reshape(exact.shape)
    for firsts in pairings:  # rounding may have taken a pair past the limit
        sums = codes[:, firsts] + codes[:, firsts + 1]
        codes[:, firsts] -= sums - sums.clip(-_LARGEST_PAIR, _LARGEST_PAIR)

    errors = (codes - exact).reshape(groups, outputs, -1, inputs).sum(2)
    drift = np.einsum("goi,gi->go", errors, input_mean.reshape(groups, inputs)).ravel()
    bias = np.rint((layer.bias / steps - drift) / input_step)
    stored = np.moveaxis(codes.astype(np.int8).reshape(layer.outputs, *kernel, inputs), -1, 1)
    return Rounded(np.ascontiguousarray(stored), steps, bias.astype(np.int32))


def _with_error_feedback(exact: Array, kernel: list[int]) -> Array:
    """Round [output, tap, input] tap by tap. Neighboring pixels are alike, so each tap can cancel earlier errors."""
    distances = sum(abs(axis[:, None] - axis) for axis in np.indices(kernel).reshape(len(kernel), exact.shape[1]))
    factor = np.linalg.cholesky(np.linalg.inv(np.atleast_2d(_CORRELATION**distances))).astype(np.float32)
    codes = exact.swapaxes(0, 1).copy()
    for tap, column in enumerate(factor.T):
        wanted = codes[tap].copy()
        codes[tap] = np.clip(np.rint(wanted), -_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        for later in tap + 1 + np.flatnonzero(abs(column[tap + 1 :]) > 1e-3):
            codes[later] += (codes[tap] - wanted) * (column[later] / column[tap])
    return codes.swapaxes(0, 1)


def _pairings(length: int, channels: int) -> list[Array]:
    """Where the pairs of a row start. onnxruntime pairs along the whole row, and OpenVINO within each tap."""
    along_row, places = np.arange(0, length - 1, 2), np.arange(length) % channels
    within_taps = np.flatnonzero((places % 2 == 0) & (places + 1 < channels))
    return [along_row, within_taps] if channels % 2 else [along_row]
