"""The mean and variance of each channel: as measured over batches, and as a BatchNorm holds them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnfold.pytorch.checkpoints.state_dicts import track_statistics
from bnfold.reports import Movement

_ROUNDING = torch.finfo(torch.float32).eps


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
        center = values.mean(axes, keepdim=True, dtype=torch.float32)
        centered = values - center
        rest, square = (part.cpu().double() for part in (centered.mean(axes), centered.square_().mean(axes)))
        return cls(values.numel() // len(rest), center.flatten().cpu() + rest, (square - rest**2).clamp(min=0))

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


class Layer:
    """A BatchNorm's running statistics. A layer that tracks none is given some."""

    def __init__(self, name: str, module: _BatchNorm, device: torch.device) -> None:
        self.name, self.epsilon = name, module.eps
        self._had_statistics = module.running_mean is not None
        self.running_mean, self._running_var = track_statistics(module, device)
        self._original = self._statistics()

    def has(self, moments: Moments, tolerance: float) -> bool:
        """Whether the layer holds these moments. `tolerance` is relative to the variance, or for a mean to its root."""
        own, variance = self._statistics(), moments.variance + self.epsilon
        mean_fits = (own.mean - moments.mean).abs() <= tolerance * variance.sqrt() + _ROUNDING * moments.mean.abs()
        variance_fits = (own.variance - moments.variance).abs() <= tolerance * variance
        return moments.is_finite and bool((mean_fits & variance_fits).all())

    def assign(self, moments: Moments) -> None:
        self.running_mean.copy_(moments.mean.float())
        self._running_var.copy_(moments.variance.float())

    def restore(self) -> None:
        self.assign(self._original)

    def movement(self) -> Movement:
        if not self._had_statistics:
            return Movement(self.name, None, None)
        old, new = self._original, self._statistics()
        shifts, ratios = (new.mean - old.mean).abs() / self._std(new), self._std(new) / self._std(old)
        return Movement(self.name, float(shifts.max()), float(ratios[ratios.log().abs().argmax()]))

    def _statistics(self) -> Moments:
        return Moments(0, self.running_mean.cpu().double(), self._running_var.cpu().double())

    def _std(self, moments: Moments) -> Tensor:
        return (moments.variance + self.epsilon).sqrt()
