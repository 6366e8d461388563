"""The mean and variance of each channel, over any number of batches."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    count: int
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        """Over samples and positions, with the channels on axis 1."""
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
        return cls(values.numel() // len(mean), mean.cpu().double(), variance.cpu().double())

    def __add__(self, other: "Moments") -> "Moments":
        """The moments of both sets together. The last term is the variance between them."""
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(count, self.mean + share * gap, variance)
