"""What calibration learns about each channel of a tensor, in memory that does not grow with the samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array

_PEAKS_KEPT = 12
# A tail's heaviness is a usual value, plus a slope times how much more its peaks scatter than exponential ones would.
_HEAVINESS, _SLOPE, _LIGHTEST, _HEAVIEST = 0.1, 0.5, 0.02, 0.3
_LEAST_SPREAD = 0.005  # as a share of the threshold, for peaks that are all alike, such as those of white pixels


class Tail(NamedTuple):
    """How far each channel reaches from zero, on one side.

    A sample's peak passes `threshold` at some `rate`, and then by an amount with a generalized Pareto distribution,
    of scale `spread` and shape `heaviness`. Unlike the largest value seen, this says what a range will cost on samples
    that have not been seen.
    """

    threshold: Array
    spread: Array
    rate: Array
    heaviness: Array

    @classmethod
    def fit(cls, peaks: Array, samples: int) -> Tail:
        """From the largest peaks of each channel, as [peak, channel]."""
        peaks = np.maximum(peaks, 0, dtype=np.float64)
        threshold = peaks.min(0)
        beyond = np.maximum((peaks > threshold).sum(0), 1)
        spread = (peaks - threshold).sum(0) / beyond
        # One channel's few peaks cannot tell how heavy its tail is, but those of all channels can.
        unevenness = (np.square(peaks - threshold).sum(0) / beyond)[spread > 0] / spread[spread > 0] ** 2
        excess = (unevenness - (2 * beyond / (beyond + 1))[spread > 0]).sum() / max(unevenness.size, 1)
        heaviness = np.full(spread.shape, np.clip(_HEAVINESS + excess * _SLOPE, _LIGHTEST, _HEAVIEST))
        return cls(threshold, np.maximum(spread, _LEAST_SPREAD * threshold), beyond / samples, heaviness)

    @property
    def reach(self) -> Array:
        """A range that few samples exceed."""
        return np.asarray(self.threshold + 3 * self.spread)

    def times(self, factors: Array) -> Tail:
        return self._replace(threshold=self.threshold * factors, spread=self.spread * factors)

    def within(self, limit: float) -> Tail:
        """The tail of a tensor whose values make no difference beyond `limit`."""
        threshold = np.minimum(self.threshold, limit)
        spread = np.clip((limit - threshold) / 3, _LEAST_SPREAD * threshold, self.spread)
        return self._replace(threshold=threshold, spread=spread)

    def clipped(self, bound: Array) -> Array:
        """The mean square of what is cut off a sample's peak at `bound`."""
        distance = (self.threshold - bound) / np.maximum(self.spread, 1e-30)
        shape = self.heaviness
        beyond = (2 - 1 / shape) * np.log1p(shape * np.maximum(-distance, 0))
        at_threshold = 2 * self.rate * self.spread**2 / ((1 - shape) * (1 - 2 * shape))
        return np.asarray(at_threshold * np.exp(beyond + np.clip(distance, 0, 100)))


@dataclass(frozen=True)
class Statistics:
    """The statistics of one tensor, with one number for each channel."""

    positions: float  # how many values a channel has in one sample
    mean: Array
    power: Array  # the mean square
    nonzero: Array  # the share of values that are not zero, as those after a Relu often are
    above: Tail
    below: Tail

    def times(self, factors: Array) -> Statistics:
        """With a positive factor on each channel."""
        tails = (tail.times(factors) for tail in (self.above, self.below))
        return Statistics(self.positions, self.mean * factors, self.power * factors**2, self.nonzero, *tails)

    @property
    def variance(self) -> Array:
        """It has a floor, since a variance far below the mean square is lost in the rounding of float32 sums."""
        return np.asarray(np.maximum(self.power - self.mean**2, 1e-7 * self.power))

    @property
    def is_signed(self) -> bool:
        return bool(self.below.spread.any())


class Tally:
    """Running sums and the largest peaks of any number of channels."""

    def __init__(self, channels: int) -> None:
        self._samples = 0
        self._sums = np.zeros((4, channels))
        self._peaks = np.full((2, _PEAKS_KEPT, channels), -np.inf, np.float32)

    def add(self, counts: Array, positives: Array, sums: Array, squares: Array, highest: Array, lowest: Array) -> None:
        """One sample, with one number for each channel in each array."""
        self._samples += 1
        self._sums += (counts, positives, sums, squares)
        peaks = np.stack([highest, -lowest])
        for rank in range(_PEAKS_KEPT):  # an insertion sort, of all channels at once
            kept = self._peaks[:, rank].copy()
            self._peaks[:, rank], peaks = np.maximum(kept, peaks), np.minimum(kept, peaks)

    def statistics(self, channels: slice) -> Statistics | None:
        """None if these channels held no values, or some that are not finite."""
        counts, positives, sums, squares = self._sums[:, channels]
        if not (counts.all() and np.isfinite(squares).all()):
            return None
        kept = min(_PEAKS_KEPT, max(self._samples // 2, 2), self._samples)
        above, below = (Tail.fit(peaks[:kept, channels], self._samples) for peaks in self._peaks)
        nonzero = np.where(below.spread > 0, 1, np.maximum(positives / counts, 1e-3))
        return Statistics(float(counts[0]) / self._samples, sums / counts, squares / counts, nonzero, above, below)
