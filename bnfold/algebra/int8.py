"""How much more noise int8 would add after a fold than before it, estimated without data.

Per-tensor quantization has one step size, proportional to the range, so a channel much smaller than the largest loses
resolution. A loss is a ratio of noise powers. A tensor's `statistics` are the transform that makes it out of
standard normal noise: its scale is each channel's deviation, and its shift the mean.
"""

import math

import numpy as np

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm

_REACH = 4.0  # standard deviations from the mean to the largest value
_ROWS = 32  # output channels sampled from each group


def rectified(statistics: Affine) -> Affine:
    """The statistics after a Relu."""
    deviation, mean = abs(statistics.scale), statistics.shift
    z = np.clip(np.nan_to_num(mean / deviation), -_REACH, _REACH)
    above, density = np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2, np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    first, second = z * above + density, (z * z + 1) * above + z * density
    return Affine(deviation * np.sqrt(second - first**2), np.maximum(deviation * first, mean))


def input_loss(layer: Linear, statistics: Affine) -> float:
    """The loss of a layer that has absorbed transforms on its input. `statistics` describe the original input."""
    groups, outputs, inputs = layer.weights.shape[:3]
    rows = layer.weights.read()[:, :: -(-outputs // _ROWS)]
    taps = np.abs(rows.reshape(*rows.shape[:3], -1).transpose(3, 0, 1, 2), dtype=np.float64, order="C")
    peaks, energies = taps.max(0), np.einsum("tgoi,tgoi->goi", taps, taps)
    deviation, mean, scale, shift = (
        np.full(layer.inputs, part).reshape(groups, 1, inputs)
        for part in (*statistics.channels(layer.axis, layer.inputs), layer.in_scale, layer.in_shift)
    )
    signal = np.vecdot(energies, deviation**2)
    importance = 1 / (signal + signal.mean())

    def noises(scale: Array, deviation: Array, mean: Array) -> Array:
        """The noise with per-tensor and with per-channel weight quantization."""
        from_input = _span(deviation, mean) ** 2 * np.vecdot(energies, scale**2)
        spans, power = 2 * (peaks * abs(scale)).max(-1), len(taps) * (deviation**2 + mean**2).sum(-1)
        return np.array([np.vdot(importance, from_input + span**2 * power) for span in (spans.max(), spans)])

    moved = (np.where(scale == 0, 0, part / scale) for part in (deviation, mean - shift))
    return _ratio(noises(scale, *moved), noises(np.ones(inputs), deviation, mean))


def output_loss(old: Linear, new: Linear, norm: Norm | None, transform: Affine) -> float:
    """The loss of a layer whose output absorbs some or all channels of `transform`, the fold's backward part."""
    scale = _one_for_nan(abs(new.out_scale / old.out_scale))
    importance = scale**2
    if norm and transform.scale.size > 1:  # channels may have been rearranged on the way, and are known by their scale
        order = np.argsort(sent := abs(transform.scale).ravel())
        importance = np.interp(scale, sent[order], np.resize(_importance(norm), sent.size)[order])
    peaks = old.weights.peaks * abs(old.out_scale)
    return _rescaling_loss((peaks * scale).max() / peaks.max(), scale, importance)


def tensor_loss(norm: Norm, transform: Affine) -> float:
    """For a BatchNorm's input, once `transform` has been applied to it."""
    old, new = norm.input_statistics, norm.input_statistics.then(transform)
    growth = _span(new.scale, new.shift) / _span(old.scale, old.shift)
    return _rescaling_loss(growth, transform.scale.ravel(), _importance(norm))


def _importance(norm: Norm) -> Array:
    """A unit that never fires, or has a gamma of zero, passes on no noise."""
    return norm.output_statistics.scale.ravel() ** 2


def _rescaling_loss(growth: float, scale: Array, importance: Array) -> float:
    """The loss if the step size grows by `growth` in one of two equal sources of noise, weights and activations."""
    losses = np.where((scale == 0) | (importance == 0), 0, importance * (growth / scale) ** 2)
    before = importance.sum() / importance.size
    return _ratio(before + losses.sum() / losses.size, 2 * before)


def _ratio(after: Array, before: Array) -> float:
    """The worst one. Where there is no signal, nothing is lost."""
    return float(_one_for_nan(after / before).max())


def _one_for_nan(ratios: Array) -> Array:
    return np.where(np.isnan(ratios), 1, ratios)


def _span(deviation: Array, mean: Array) -> float:
    """A quantizer's range always includes zero."""
    reach = _REACH * abs(deviation)
    return np.float64((mean + reach).max(initial=0) - (mean - reach).min(initial=0))
