"""Reading and replacing the statistics of one BatchNorm."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnfold.pytorch.checkpoints.state_dicts import track_statistics
from bnfold.pytorch.recalibration.moments import Moments
from bnfold.reports import Movement

_ROUNDING = torch.finfo(torch.float32).eps


class Layer:
    """A BatchNorm that has no statistics gets some."""

    def __init__(self, name: str, module: _BatchNorm, device: torch.device) -> None:
        self.name, self.epsilon = name, module.eps
        self._had_statistics = module.running_mean is not None
        self.running_mean, self._running_var = track_statistics(module, device)
        self._original = self._statistics()

    def has(self, moments: Moments, tolerance: float) -> bool:
        """To within a fraction of the variance, and for the mean of the standard deviation."""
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
