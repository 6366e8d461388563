"""Where a convolution's taps fall on its input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from bnfold.algebra.dims import Dim


class Taps(NamedTuple):
    """The taps along one axis, and the zeros added before and after it."""

    number: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.number - 1) * self.dilation + 1

    @property
    def offsets(self) -> range:
        """The input positions that output 0 reads."""
        return range(-self.before, self.span - self.before, self.dilation)

    def outputs(self, size: Dim) -> int:
        """The output's length. For a dynamic size, the padding minus the span, which serves only to compare Taps."""
        slack = self.before + self.after - self.span
        return (size + slack) // self.stride + 1 if isinstance(size, int) else slack

    def same_padded(self, size: Dim, extra_after: bool) -> Taps | None:
        """The taps under ONNX's SAME padding, unless that depends on a dynamic dimension."""
        if isinstance(size, int):
            total = self.span - 1 - (size - 1) % self.stride
        elif self.stride == 1 or (self.span, self.stride) == (1, 2):
            total = self.span - 1
        else:
            return None
        if total < -1:  # runtimes disagree on whether this crops
            return None
        half, rest = max(total, 0) // 2, (max(total, 0) + 1) // 2
        return self._replace(before=half, after=rest) if extra_after else self._replace(before=rest, after=half)

    def union(self, other: Taps, size: Dim) -> Taps | None:
        """The fewest evenly spaced taps that include both, if both give outputs at the same places."""
        if self.stride != other.stride or self.outputs(size) != other.outputs(size):
            return None
        offsets = {*self.offsets, *other.offsets}
        low, high = min(offsets), max(offsets)
        dilation = math.gcd(*(offset - low for offset in offsets)) or 1
        after = self.after + high - self.offsets[-1]
        return Taps((high - low) // dilation + 1, self.stride, dilation, -low, after)

    def then(self, after: Taps) -> Taps | None:
        """The taps of two sequential layers. The second may pad only if the first has a kernel size of 1."""
        if self.number > 1 and (after.before or after.after):
            return None
        steps = [
            step
            for step, number in [(self.dilation, self.number), (self.stride * after.dilation, after.number)]
            if number > 1
        ]
        dilation, reach = math.gcd(*steps) or 1, self.span - 1 + self.stride * (after.span - 1)
        pads = self.before + self.stride * after.before, self.after + self.stride * after.after
        return Taps(reach // dilation + 1, self.stride * after.stride, dilation, *pads)

    def within(self, wider: Taps) -> slice:
        start = (wider.before - self.before) // wider.dilation
        step = self.dilation // wider.dilation if self.number > 1 else 1
        return slice(start, start + (self.number - 1) * step + 1, step)


class Transposition(NamedTuple):
    """The further settings of a transposed convolution."""

    auto_pad: str
    output_padding: tuple[int, ...] | None
    output_shape: tuple[int, ...] | None


@dataclass(frozen=True)
class Window:
    """The taps on every spatial axis; a dense layer has none."""

    axes: tuple[Taps, ...] = ()
    auto_pad: str | None = None  # SAME padding whose amount depends on a dynamic dimension
    transposed: Transposition | None = None

    @property
    def is_explicit(self) -> bool:
        """Whether the taps describe it fully. Any other window combines only with an equal one."""
        return not (self.auto_pad or self.transposed)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(taps.number for taps in self.axes)

    @property
    def pads(self) -> tuple[int, ...]:
        """In ONNX's order."""
        return (*(taps.before for taps in self.axes), *(taps.after for taps in self.axes))

    @property
    def is_padded(self) -> bool:
        return not self.is_explicit or any(self.pads)

    @property
    def is_pointwise(self) -> bool:
        return all(taps.number == taps.stride == 1 for taps in self.axes)

    def padded(self, before: tuple[int, ...], after: tuple[int, ...]) -> Window:
        axes = zip(self.axes, before, after, strict=True)
        return replace(self, axes=tuple(t._replace(before=t.before + b, after=t.after + a) for t, b, a in axes))

    def union(self, other: Window, sizes: tuple[Dim, ...]) -> Window | None:
        if self == other:
            return self
        if not (self.is_explicit and other.is_explicit) or len(self.axes) != len(other.axes):
            return None
        axes = [a.union(b, size) for a, b, size in zip(self.axes, other.axes, sizes, strict=True)]
        return Window(tuple(filter(None, axes))) if all(axes) else None

    def then(self, after: Window) -> Window | None:
        """The window of two layers in a row."""
        if len(self.axes) != len(after.axes):
            return None
        for one, other in ((self, after), (after, self)):
            if one.is_pointwise and not one.is_padded:
                return other
        axes = [first.then(second) for first, second in zip(self.axes, after.axes, strict=True)]
        return Window(tuple(filter(None, axes))) if all(axes) and self.is_explicit and after.is_explicit else None
