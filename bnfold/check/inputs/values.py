"""Which numbers are worth feeding to an input, going by what the model does with it first."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM, RESHAPES, attribute, op, operand, reads, required

_KEEPERS = frozenset({"Cast", "Identity"})
_MOVERS = RESHAPES | _KEEPERS | {"Concat", "Expand", "Gather", "Slice", "Split", "Transpose"}
_SUMMARIES = frozenset({"Abs", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"})
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_LARGEST_LIST = 8  # of constants in one comparison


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

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.asarray(rng.random(shape, np.float32) * self.high)


Range = Normal | Uniform
STANDARD, PIXELS, UNIT = Normal(), Uniform(255), Uniform(1)


def implied_range(value: ir.Value, analysis: Analysis) -> Normal | None:
    """The numbers that a leading Sub, Div or BatchNorm would turn into standard normal ones."""
    found, waiting = None, [(value, Normal(), False)]
    for value, known, is_moved in waiting:  # breadth first, so the longest chain is found last
        for node, index in reads(value):
            if op(node) in _MOVERS and not index:
                waiting.append((node.outputs[0], known, is_moved or op(node) not in _KEEPERS))
                continue
            with suppress(ValueError):  # constants that do not broadcast, which onnxruntime will point out
                if (step := _undo(node, index, analysis)) and step.is_finite:
                    mean, deviation = (np.mean(p) if is_moved else p for p in (step.mean, step.deviation))
                    found = Normal(known.mean + known.deviation * mean, known.deviation * deviation)
                    waiting += [] if op(node) == BATCHNORM else [(node.outputs[0], found, is_moved)]
    return found


def _undo(node: ir.Node, index: int, analysis: Analysis) -> Normal | None:
    """What an operand must be for the result to be standard normal, if the other operands are constants."""
    if op(node) == BATCHNORM and not index:
        mean, variance = (analysis.constant(operand(node, place)) for place in (3, 4))
        if mean is None or variance is None:
            return None
        spatial = (1,) * (len(analysis.shape(required(node)) or ()) - 2)
        return Normal(mean.reshape(-1, *spatial), np.sqrt(np.abs(variance)).reshape(-1, *spatial))
    if op(node) not in ("Add", "Div", "Mul", "Sub") or (number := analysis.constant(operand(node, 1 - index))) is None:
        return None
    number = number.astype(np.float64)
    if op(node) in ("Add", "Sub"):
        return Normal(number if op(node) == "Sub" else -number)
    is_usable = number.all() and (op(node) == "Mul" or not index)
    return Normal(0.0, number if op(node) == "Div" else 1 / number) if is_usable else None


def landmarks(value: ir.Value, analysis: Analysis) -> Iterator[float]:
    """Numbers on both sides of each constant that an input is compared with."""
    is_float, waiting = analysis.info(value).dtype.is_floating_point(), [value]
    for value in waiting:
        for node, index in reads(value):
            if op(node) in _MOVERS | _SUMMARIES and not index:
                waiting.append(node.outputs[0])
            elif op(node) in _COMPARISONS and (numbers := analysis.constant(operand(node, 1 - index))) is not None:
                for number in np.unique(numbers)[:_LARGEST_LIST].tolist() if numbers.dtype.kind in "iuf" else ():
                    step = 1 + abs(number) / 2 if is_float else 1
                    yield from (number, number + step, number - step)[: 2 if op(node) == "Equal" else 3]


def table_length(value: ir.Value, analysis: Analysis) -> int | None:
    """The length of what an input indexes, if it is a list of indices."""
    lookups = (n for n, index in value.uses() if (op(n), index) == ("Gather", 1) and not attribute(n, "axis"))
    shapes = (analysis.shape(required(node)) for node in lookups)
    return min((shape[0] for shape in shapes if shape and isinstance(shape[0], int)), default=None)


def _fits(part: Array | float, shape: tuple[int, ...]) -> bool:
    own = np.shape(part)
    return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))
