"""The distributions that random floats are drawn from."""

from dataclasses import dataclass

import numpy as np

from bnfold.algebra.affine import Array


@dataclass(frozen=True)
class Normal:
    mean: Array | float = 0.0
    deviation: Array | float = 1.0

    @property
    def is_finite(self) -> bool:
        return all(np.size(part) and np.isfinite(part).all() for part in (self.mean, self.deviation))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        mean, deviation = (part if _fits(part, shape) else np.mean(part) for part in (self.mean, self.deviation))
        return np.asarray(rng.standard_normal(shape, np.float32) * deviation + mean)


@dataclass(frozen=True)
class Uniform:
    high: float
    low: float = 0

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.asarray(rng.random(shape, np.float32) * (self.high - self.low) + self.low)


@dataclass(frozen=True)
class Flat:
    """Standard normal numbers that vary only with the batch and the channel, so that a global maximum hides none."""

    channel_axis: int

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        varied = (0, self.channel_axis % max(len(shape), 1))
        numbers = rng.standard_normal([n if axis in varied else 1 for axis, n in enumerate(shape)], np.float32)
        return np.broadcast_to(numbers, shape).copy()


Distribution = Normal | Uniform | Flat
STANDARD, PIXELS, UNIT = Normal(), Uniform(255), Uniform(1)


def _fits(part: Array | float, shape: tuple[int, ...]) -> bool:
    own = np.shape(part)
    return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))
