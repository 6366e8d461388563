"""Cross-layer equalization: the scale for each channel that suits a per-tensor quantizer best, chosen without data.

Such a quantizer gives all weights of a layer one step, and all channels of a tensor another. Scaling a channel up
enlarges its values and the weights that make it, and shrinks the weights that read it. So one scale has to even out
three kinds of range at once.
"""

import numpy as np

from bnfold.algebra.affine import Affine, Array, median
from bnfold.algebra.linear import Linear

_REACH = 4.0  # deviations from the mean to the largest value
# The limits on a scale, up or down. Without statistics, more could make the activations as uneven as the weights were.
_MOST_BY_WEIGHTS, _MOST_WITH_STATISTICS = 4, 64


def output_peaks(layer: Linear) -> Array:
    """The largest of the weights that make each channel."""
    return np.asarray(layer.weights.peaks * abs(layer.out_scale))


def input_peaks(layer: Linear) -> Array:
    """The largest of the weights that read each channel."""
    weights = layer.scaled_weights(np.float32)
    return np.asarray(np.abs(weights, out=weights).max(1).reshape(layer.inputs, -1).max(1))


def value_ranges(statistics: Affine, is_rectified: bool) -> Array:
    """How far each channel reaches from zero, given its deviation as a scale and its mean as a shift."""
    deviation, mean = abs(statistics.scale.ravel()), statistics.shift.ravel()
    # A channel that a Relu all but silences is given some range, so that it is not scaled up without bound.
    return np.asarray(np.maximum((mean if is_rectified else abs(mean)) + _REACH * deviation, deviation))


def equalizing_scale(making: Array, reading: Array, ranges: Array | None = None) -> Array:
    """From the peaks of the weights on both sides of each channel, and its value range if that is known.

    The weights ask for the scale that makes both peaks equal, and the values for the one that makes all ranges equal.
    The result is their geometric mean. Dead channels are left alone.
    """
    scale, most = np.sqrt(reading / making), _MOST_BY_WEIGHTS
    if ranges is not None:
        scale, most = np.sqrt(scale / ranges), _MOST_WITH_STATISTICS
    is_alive = np.isfinite(scale) & (scale > 0)
    typical = median(scale[is_alive]) if is_alive.any() else 1
    return np.where(is_alive, np.clip(scale / typical, 1 / most, most), 1)
