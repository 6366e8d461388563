"""Finding a layer's dead channels by interval arithmetic, and pruning them.

Nothing here assumes a size for the inputs: where the graph sets no bound, a channel may hold any number of its type.
"""

import math
from collections.abc import Sequence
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


class ValueRange(NamedTuple):
    """For each channel, bounds that hold at every position and for every finite input."""

    low: Array
    high: Array

    @classmethod
    def unbounded(cls, channels: int, precision: Precision) -> "ValueRange":
        return cls(np.full(channels, -precision.largest), np.full(channels, precision.largest))

    @classmethod
    def around(cls, center: Array, radius: Array) -> "ValueRange":
        return cls(center - radius, center + radius)

    @property
    def center(self) -> Array:
        return self.low / 2 + self.high / 2

    @property
    def radius(self) -> Array:
        return self.high / 2 - self.low / 2

    @property
    def spans_zero(self) -> Array:
        return np.asarray((self.low < 0) & (self.high >= 0))

    def take(self, positions: Array) -> "ValueRange":
        return ValueRange(self.low[positions], self.high[positions])

    def with_zero(self) -> "ValueRange":
        """The range once padding is mixed in at the border."""
        return ValueRange(np.minimum(self.low, 0), np.maximum(self.high, 0))

    def within(self, precision: Precision) -> "ValueRange":
        """Clamped to the type's finite range. A NaN bound is unknown, so it becomes the widest one."""
        largest = precision.largest
        return ValueRange(np.fmin(np.fmax(self.low, -largest), largest), np.fmax(np.fmin(self.high, largest), -largest))

    def rounded(self, precision: Precision) -> "ValueRange":
        return ValueRange(*(end.astype(precision.dtype).astype(np.float64) for end in self.within(precision)))

    def is_constant(self, precision: Precision) -> Array:
        """Which channels are constant, to within the type's rounding error."""
        return np.asarray(self.radius <= np.abs(self.center) * precision.eps + precision.floor)


def is_faint(magnitudes: Array) -> bool:
    """Whether the smallest magnitude is so far below the largest that it may be negligible."""
    return bool(magnitudes.min() <= _FAINT * magnitudes.max())


def has_faint_channels(layer: Linear) -> bool:
    """Whether a filter, or all weights of an input channel, may be nearly zero. Only a sample is examined."""
    if layer in _has_faint_channels:
        return _has_faint_channels[layer]
    weights, factor = layer.weights.read(), layer.factor()

    def peaks(kept: int, sampled: int) -> Array:
        """The largest |weight| per index of `kept`, over a sample of `sampled`. Leading axes reduce fastest."""
        few, order = (*[slice(None)] * sampled, slice(_SAMPLE)), (sampled, *range(3, weights.ndim), 0, kept)
        sample = np.multiply(weights[few].transpose(order), factor[few].transpose(order), order="C")
        return np.asarray(np.abs(sample, out=sample).reshape(-1, math.prod(sample.shape[-2:])).max(axis=0))

    return _has_faint_channels.setdefault(layer, is_faint(peaks(1, 2)) or is_faint(peaks(2, 1)))


def _magnitudes(weights: Array) -> Array:
    """The absolute weights as [group, out, in], summed over the kernel."""
    sums = np.abs(weights, dtype=np.promote_types(weights.dtype, np.float32), order="C")
    return np.asarray(np.einsum("goik->goi", sums.reshape(*weights.shape[:3], -1)))


def _on_inputs(weights: Array, inputs: Array) -> Array:
    """The weights that read some inputs. The indices are in range, and numpy clips them faster than it checks them."""
    return weights.take(inputs, 2, mode="clip")


def _gains(layer: Linear) -> Array:
    """The most that each output of a layer with one group can change with each input."""
    return np.asarray(_magnitudes(layer.weights.read())[0] * np.outer(np.abs(layer.out_scale), np.abs(layer.in_scale)))


def _filter_peaks(layer: Linear) -> Array:
    return np.asarray(layer.weights.peaks * np.abs(layer.out_scale) * np.abs(layer.in_scale).max())


def output_range(layer: Linear, precision: Precision) -> ValueRange:
    """Bounds on each output channel, for an unbounded input."""
    radius = _filter_peaks(layer) * (layer.cost // layer.outputs) * precision.largest
    return ValueRange.around(layer.bias, radius).within(precision)


def output_range_for(layer: Linear, given: ValueRange) -> ValueRange:
    given = given.with_zero() if layer.window.is_padded else given
    low, high = (end.reshape(layer.groups, 1, -1, 1) for end in given)
    weights = layer.scaled_weights().reshape(*layer.weights.shape[:3], -1)
    terms = weights * low, weights * high
    return ValueRange(*(layer.bias + end(*terms).sum(axis=(2, 3)).ravel() for end in (np.minimum, np.maximum)))


def decayed_filters(layer: Linear, readers: Sequence[Linear], precision: Precision) -> Array:
    """The filters that weight decay has made negligible beside the layer's other filters.

    Only rectifiers and pools may lie between the layer and its readers, so that all terms grow alike with the input.
    A filter is then compared, for each input separately, with what that input contributes through the other filters.
    """
    peaks, margin, none = _filter_peaks(layer), precision.eps**2, np.zeros(layer.outputs, bool)
    if not ((peaks > 0) & (peaks <= margin * peaks.max())).any():
        return none
    own = _gains(layer)
    decayed = np.asarray((own <= margin * own.max(axis=0)).all(axis=1))
    is_magnified = (
        (theirs[:, decayed] @ own[decayed] > margin * (theirs @ own)).any() for theirs in map(_gains, readers)
    )
    return none if any(is_magnified) else decayed


class Needs(NamedTuple):
    """What a layer needs of each of its input channels."""

    variation: Array  # True where the channel's variation affects the output
    constant: Array  # True where its constant part, the center of its range, does


def needs_of(layer: Linear, given: ValueRange, precision: Precision) -> Needs:
    """A term is negligible if all such terms together stay below the rounding error that the sum always has."""
    weights, by_group = layer.weights.read(), (layer.groups, -1)
    in_scale, out_scale = np.abs(layer.in_scale), np.abs(layer.out_scale)
    # At a padded border, any term but the bias may be missing.
    nearest_to_zero = np.abs(np.clip(0, given.low, given.high)) * in_scale * (not layer.window.is_padded)
    sizes = (in_scale * np.stack([given.radius, np.abs(given.center)])).reshape(2, *by_group)

    def importance(certain_terms: Array | float) -> Array:
        """For each [group, out], its scale over the error that one term may add to it."""
        least = np.abs(layer.bias) + out_scale * certain_terms
        allowed = np.maximum(least * precision.eps / 2 / weights.shape[2], precision.floor)
        return np.asarray(out_scale / allowed).reshape(by_group)

    # A few strong filters show that most channels are needed, even with an upper bound for the certain terms.
    peaks = layer.weights.peaks
    at_least = importance(peaks * nearest_to_zero.sum() * math.prod(layer.window.kernel))
    strong = np.arange(layer.groups)[:, None], np.argsort(at_least * peaks.reshape(by_group))[:, -_SAMPLE:]
    needed = sizes * np.einsum("goi,go->gi", _magnitudes(weights[strong]), at_least[strong]) > 1
    # Only the other channels take all filters.
    if (in_doubt := np.flatnonzero((~needed & (sizes != 0)).any(axis=(0, 1)))).size:
        if nearest_to_zero.any():
            magnitudes = _magnitudes(weights)
            certain = np.einsum("goi,gi->go", magnitudes, nearest_to_zero.reshape(by_group)).ravel()
            sensitivity = np.einsum("goi,go->gi", magnitudes, importance(certain))[:, in_doubt]
        else:
            sensitivity = np.einsum("goi,go->gi", _magnitudes(_on_inputs(weights, in_doubt)), importance(0.0))
        needed[..., in_doubt] = sizes[..., in_doubt] * sensitivity > 1
    return Needs(*needed.reshape(2, -1))


def without_constants(layer: Linear, removed: Array, carriers: Array) -> Linear:
    """The layer, compensated for constant inputs that will be pruned. Both arrays hold constants, or else zero.

    Without padding, a constant folds into the bias. With padding its effect differs at the border, so its kernel is
    added to those of the `carriers`, the constant channels that stay, each in proportion to its value.
    """
    if not (layer.window.is_padded and removed.any()):
        return replace(layer, bias=layer.bias + layer.response(removed))
    removed, carriers = removed.reshape(layer.groups, -1), carriers.reshape(layer.groups, -1)
    shares = np.divide(
        carriers, (carriers**2).sum(axis=1, keepdims=True), np.zeros(carriers.shape), where=carriers != 0
    )

    def read() -> Array:
        weights = layer.weights.read()
        if (layer.in_scale == 1).all():
            weights = weights.astype(np.promote_types(weights.dtype, np.float32))
        else:
            weights = weights * replace(layer, out_scale=np.ones(1)).factor()
        columns = np.flatnonzero(removed.any(axis=0))
        kernels = np.einsum("goi...,gi->go...", _on_inputs(weights, columns), removed[:, columns])
        groups, inputs = shares.nonzero()
        weights[groups, :, inputs] += np.einsum("n,no...->no...", shares[groups, inputs], kernels[groups])
        return np.asarray(weights)

    return Linear(Weights(read, layer.weights.shape), layer.window, layer.bias, out_scale=layer.out_scale)


def narrowed(layer: Linear, outputs: Array, inputs: Array) -> Linear:
    """The layer pruned to the channels in two boolean masks. Each group keeps equally many, or none at all."""
    rows, columns = outputs.reshape(layer.groups, -1), inputs.reshape(layer.groups, -1)
    groups = np.flatnonzero(rows.any(axis=1) & columns.any(axis=1))
    rows, columns = (marks[groups].nonzero()[1].reshape(groups.size, -1) for marks in (rows, columns))

    def read() -> Array:
        weights = layer.weights.read()
        if layer.groups == 1:  # several times as fast
            weights = weights if outputs.all() else weights[0, rows[0]][None]
            return weights if inputs.all() else _on_inputs(weights, columns[0])
        return np.asarray(weights[groups[:, None, None], rows[:, :, None], columns[:, None, :]])

    shape = (groups.size, rows.shape[1], columns.shape[1], *layer.window.kernel)
    in_scale, out_scale = (
        s if s.size == 1 else s[kept] for s, kept in [(layer.in_scale, inputs), (layer.out_scale, outputs)]
    )
    return Linear(Weights(read, shape), layer.window, layer.bias[outputs], in_scale, out_scale)


def spreading(layer: Linear, outputs: Array) -> Linear:
    """A 1x1 layer that scatters the kept `outputs` to their old positions, and fills the others with their bias."""
    weights = np.zeros((1, outputs.size, int(outputs.sum()), *[1] * len(layer.window.axes)), np.float32)
    weights[0, outputs, np.arange(weights.shape[2])] = 1
    return Linear(Weights.of(weights), Window((Taps(),) * len(layer.window.axes)), np.where(outputs, 0, layer.bias))
