"""The mean and variance of each channel, over any number of batches."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """In float64 and on the CPU, since not every device has that type."""

    count: int
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        """Over samples and positions, with the channels on axis 1. As exact as torch.var_mean, and faster."""
        axes = [0, *range(2, values.ndim)]
        centre = values.mean(axes, keepdim=True, dtype=torch.float32)
        centred = values - centre
        rest, square = (part.cpu().double() for part in (centred.mean(axes), centred.square_().mean(axes)))
        return cls(values.numel() // len(rest), centre.flatten().cpu() + rest, (square - rest**2).clamp(min=0))

    @property
    def is_finite(self) -> bool:
        return bool((self.mean.isfinite() & self.variance.isfinite()).all())

    def __add__(self, other: "Moments") -> "Moments":
        """The moments of both sets together. The last term is the variance between them."""
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(count, self.mean + share * gap, variance)

    def following(self, before: "Moments", after: "Moments", epsilon: float) -> "Moments":
        """These moments after the scale and shift that took a part of the values from `before` to `after`."""
        gain = (after.variance + epsilon) / (before.variance + epsilon)
        variance = after.variance + gain * (self.variance - before.variance)
        return Moments(self.count, after.mean + gain.sqrt() * (self.mean - before.mean), variance.clamp(min=0))


def pool(totals: dict[str, Moments], parts: Iterable[tuple[str, Moments]]) -> dict[str, Moments]:
    """Add each part to the total of its name."""
    for name, part in parts:
        totals[name] = totals[name] + part if name in totals else part
    return totals
