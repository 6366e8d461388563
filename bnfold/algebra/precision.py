"""What each floating-point type can hold, and how results are rounded into it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bnfold.algebra.affine import Affine, Array, median
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear

# For numpy's casts, in numbers. Its default overflows the CPU's first cache, and makes it copy a scale for each weight.
BUFFER_SIZE = 1024


@dataclass(frozen=True)
class Precision:
    dtype: np.dtype[Any]
    tolerance: float  # verification's default
    offset: float  # the largest shift that a consumer may have to undo, relative to the tensor's magnitude
    gain: float  # how far a tensor may be scaled, either way
    floor: float  # the largest magnitude that is stored as zero
    reach: float  # the largest activation for which a weight must not underflow

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @property
    def largest(self) -> float:
        return float(np.finfo(self.dtype).max)

    @property
    def cancellation(self) -> float:
        """How many times as large as a sum its terms may be, so that its error stays within half the tolerance."""
        return self.tolerance / 2 / self.eps

    def rounded(self, values: Array, factor: Array | float = 1.0) -> Array:
        """`values * factor`, computed in float64 and rounded once."""
        result, underflows = np.empty_like(values, self.dtype), []
        with np.errstate(under="call", call=lambda *event: underflows.append(event)):
            np.setbufsize(BUFFER_SIZE)
            np.multiply(values, factor, out=result, dtype=np.float64, casting="same_kind")
        if underflows and self.dtype != np.float16:  # subnormal numbers make a CPU several times slower
            np.copyto(result, 0, where=np.abs(result) < self.floor)
        return result

    def check_array(self, values: Array) -> None:
        peak = np.abs(values).max(initial=0)
        self._check(peak, self.floor, peak)

    def check_layer(self, layer: Linear) -> None:
        in_scale, bias = np.abs(layer.in_scale), np.abs(layer.bias).max()
        peak = (peaks := layer.weights.peaks * np.abs(layer.out_scale)).max()
        self._check(np.maximum(peak * in_scale.max(), bias), self.floor, peak and max(peak, bias))
        # A small scale on an input means that input may be large, and with it any error in its weights.
        smallest = in_scale.min(initial=1.0, where=in_scale > 0)
        if smallest < 1 and 0 < peak * self.eps**2 < self.floor / smallest:
            typical = median(peaks[peaks > peak * self.eps])
            self._check(0, self.floor / max(smallest, 1 / self.reach), typical)

    def _check(self, largest: float, loss: float, size: float) -> None:
        limits = np.finfo(self.dtype)
        if not largest <= float(limits.max):
            raise Blocked(f"would get weights that overflow {self.dtype}", Cause.PRECISION)
        if size and loss > size * float(limits.eps):
            raise Blocked(f"would get weights that underflow {self.dtype}", Cause.PRECISION)

    def check_gain(self, gains: Array) -> None:
        if (gain := np.abs(gains).max()) > self.gain:
            raise Blocked(f"would give values {gain:.3g} times as large, too much for {self.dtype}", Cause.PRECISION)

    def check_range(self, gains: Array) -> None:
        """Make sure that sums and products of any usual size still fit, once they are scaled."""
        room = 2.0 ** (np.finfo(self.dtype).maxexp / 4)
        if not room**-2 <= (gain := np.abs(gains).max()) <= room:
            raise Blocked(
                f"would give values {gain:.3g} times as large, out of range for {self.dtype}", Cause.PRECISION
            )

    def check_cancellation(self, ratio: float) -> None:
        if ratio > self.cancellation:
            raise Blocked(
                f"would have to cancel a mean {ratio:.3g} times its result, too much for {self.dtype}", Cause.PRECISION
            )

    def check_inverse(self, transform: Affine, size: float) -> None:
        """Make sure that inverting a transform recovers values of magnitude `size` with most of their digits."""
        scale = np.abs(transform.scale)
        if scale.min() * self.gain < 1 or scale.max() > self.gain:
            extreme = scale.min() if scale.min() * self.gain < 1 else scale.max()
            raise Blocked(
                f"would have to undo a scale of {extreme:.3g}, which is not safe in {self.dtype}", Cause.PRECISION
            )
        if (offset := (np.abs(transform.shift) / scale).max()) > self.offset * size:
            raise Blocked(
                f"would have to undo a shift of {offset:.3g}, which loses too many digits in {self.dtype}",
                Cause.PRECISION,
            )


PRECISIONS = (
    Precision(np.dtype(np.float16), tolerance=1e-2, offset=4, gain=16, floor=2.0**-25, reach=65504),
    Precision(np.dtype(np.float32), tolerance=1e-4, offset=64, gain=1e4, floor=2.0**-126, reach=1e12),
    Precision(np.dtype(np.float64), tolerance=1e-9, offset=1e4, gain=1e8, floor=2.0**-1022, reach=1e100),
)
