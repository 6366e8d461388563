"""A BatchNorm that may have to stay, and can absorb other transforms meanwhile."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnfold.algebra.affine import Affine, Array, along


@dataclass(frozen=True, eq=False)
class Norm:
    """The transform, with the statistics of its input."""

    transform: Affine
    axis: int
    mean: Array
    variance: Array
    epsilon: float

    @classmethod
    def of(cls, gamma: Array, beta: Array, mean: Array, variance: Array, epsilon: float, axis: int) -> Norm:
        scale = gamma / np.sqrt(variance + epsilon)
        # Rounding can leave a variance just below zero. The scale uses it as it is, and the statistics clamp it.
        return cls(along(axis, scale, beta - scale * mean), axis, mean, np.maximum(variance, 0), epsilon)

    @cached_property
    def has_statistics(self) -> bool:
        """Converters also use the operator for a plain scale and shift, with variances of one."""
        return bool((self.variance != 1).any())

    @cached_property
    def input_sizes(self) -> Array:
        """The root mean square of each channel of the input."""
        return np.asarray(np.sqrt(self.variance + self.epsilon + self.mean**2))

    @cached_property
    def input_statistics(self) -> Affine:
        """Each channel's deviation and mean, as the transform that makes the input out of standard normal noise."""
        return along(self.axis, np.sqrt(self.variance), self.mean)

    @cached_property
    def output_statistics(self) -> Affine:
        return self.input_statistics.then(self.transform)

    @cached_property
    def output_size(self) -> float:
        """The root mean square of the output."""
        scale, shift = self.transform.channels(self.axis, self.mean.size)
        return float(np.sqrt(np.mean(scale**2 * (self.variance + self.epsilon) + (scale * self.mean + shift) ** 2)))

    def after(self, transform: Affine) -> Norm:
        transform.channels(self.axis, self.mean.size)
        return replace(self, transform=self.transform.then(transform))

    def before(self, transform: Affine) -> Norm:
        """A transform, followed by this BatchNorm. The statistics follow the input wherever that is well defined."""
        scale, shift = transform.channels(self.axis, self.mean.size)
        usable = (np.abs(scale) > 1e-2) & (np.abs(scale) < 1e2)
        mean = np.where(usable, (self.mean - shift) / scale, self.mean)
        variance = np.where(usable, self.variance / scale**2, self.variance)
        return replace(self, transform=transform.then(self.transform), mean=mean, variance=variance)

    def arrays(self, dtype: np.dtype[np.generic]) -> tuple[Array, Array, Array, Array]:
        """Gamma, beta, mean and variance, the first two making up for the rounding of the statistics."""
        mean, variance = (values.astype(dtype).astype(np.float64) for values in (self.mean, self.variance))
        scale, shift = self.transform.channels(self.axis, mean.size)
        return scale * np.sqrt(variance + self.epsilon), shift + scale * mean, mean, variance
