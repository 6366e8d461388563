"""Random numbers for one input."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.check.inputs.distributions import PIXELS, UNIT, Distribution, Normal, Uniform
from bnfold.check.inputs.hints import implied_distribution, is_mask, table_length, thresholds
from bnfold.graph.analysis import Analysis

INTEGER_RANGES = (range(10), range(2), range(1, 2), range(1))  # tried in turn, as they may index a short table
_FACTORS = Uniform(2, low=1)  # for a few floats that set a size, such as a zoom or a speaking rate
_FEW = 8


@dataclass(frozen=True)
class Source:
    dtype: np.dtype[np.generic]
    distributions: list[Distribution] = field(default_factory=list)  # those that the model suggests for floats
    settings: list[int] = field(default_factory=list)  # the values worth trying, if it is one flag or number
    thresholds: list[int] = field(default_factory=list)  # integers to mix in, if it holds many
    table: int | None = None  # the length of what it indexes
    is_mask: bool = False
    sets_size: bool = False  # so large numbers could exhaust the memory

    @classmethod
    def of(
        cls, value: ir.Value, analysis: Analysis, is_single: bool, sets_size: bool, more_thresholds: Iterable[float]
    ) -> Self:
        dtype = analysis.info(value).dtype.numpy()
        levels = list(dict.fromkeys([*thresholds(value, analysis), *more_thresholds]))
        table = table_length(value, analysis)
        if dtype.kind in "iuf" and not is_single and not table and is_mask(value, analysis):
            return cls(dtype, is_mask=True)
        if dtype.kind == "f":
            implied = implied_distribution(value, analysis)
            around = [
                Normal(level, 0.0 if is_single else 1.0) for level in levels if abs(level) < float(np.finfo(dtype).max)
            ]
            return cls(dtype, distributions=[*([implied] if implied else []), *around], sets_size=sets_size)
        if dtype.kind not in "iu":
            return cls(dtype, settings=[1, 0] if dtype.kind == "b" and is_single else [])
        whole = [int(level) for level in levels if np.iinfo(dtype).min <= level < (table or np.iinfo(dtype).max + 1)]
        settings, mixed_in = (whole, []) if is_single else ([], whole)
        return cls(dtype, settings=settings, thresholds=mixed_in, table=table, sets_size=sets_size)

    @property
    def is_guessed(self) -> bool:
        """Whether it takes integers of which nothing says how large they may be."""
        return self.dtype.kind in "iu" and not self.settings and not self.is_mask

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], floats: Distribution, integers: range) -> Array:
        if self.is_mask:
            mask = rng.random(shape) < 0.75
            mask.reshape(-1)[:: max(shape[-1], 1) if shape else 1] = True  # a row of zeros would attend to nothing
            return mask.astype(self.dtype)
        if self.dtype.kind in "iu":
            return self._integers(rng, shape, integers)
        if self.dtype.kind == "b":
            return np.asarray(rng.random(shape, np.float32) < 0.5)
        if self.dtype.kind == "O":
            return np.asarray(rng.integers(0, 10, shape)).astype(str).astype(object)
        if self.sets_size and math.prod(shape) <= _FEW:
            is_one_value = isinstance(floats, Normal) and np.all(floats.deviation == 0)  # one of its thresholds
            floats = floats if is_one_value else _FACTORS
        elif self.sets_size and floats is PIXELS:
            floats = UNIT
        with np.errstate(all="ignore"):
            return floats.draw(rng, shape).astype(self.dtype, copy=False)

    def _integers(self, rng: np.random.Generator, shape: tuple[int, ...], guess: range) -> Array:
        if guess != INTEGER_RANGES[0]:
            return np.asarray(rng.integers(guess.start, guess.stop, shape)).astype(self.dtype)
        bounds = np.iinfo(self.dtype.name)
        low, high = (bounds.min, bounds.max + 1) if self.dtype.itemsize == 1 else (guess.start, guess.stop)  # pixels
        if self.sets_size and math.prod(shape) <= _FEW:
            low, high = 2, guess.stop
        if self.table:
            low, high = 0, min(self.table, bounds.max + 1)
        array = np.asarray(rng.integers(low, high, shape)).astype(self.dtype)
        if self.thresholds:
            array = np.where(rng.random(shape) < 0.5, rng.choice(np.array(self.thresholds, self.dtype), shape), array)
        return array
