"""What a model's first nodes reveal about the values that an input expects."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from bnfold.check.inputs.distributions import Normal
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM, attribute, op, operand, reads, required
from bnfold.graph.operators import Tag, has, tagged

_MOVERS = tagged(Tag.COPIES) | {"Concat"}
_LARGEST_LIST = 8  # of constants in one comparison
_MASKING = 1e3  # a factor this large turns a mask into a term that hides scores from a Softmax


def implied_distribution(value: ir.Value, analysis: Analysis) -> Normal | None:
    """The numbers that a leading Sub, Div or BatchNorm would turn into standard normal ones."""
    found, waiting = None, [(value, Normal(), False)]
    for value, known, is_moved in waiting:  # breadth first, so the longest chain is found last
        for node, index in reads(value):
            if op(node) in _MOVERS and not index:
                waiting.append((node.outputs[0], known, is_moved or not has(node, Tag.ELEMENTWISE)))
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
    number = analysis.constant(operand(node, 1 - index)) if has(node, Tag.ARITHMETIC) else None
    if number is None:
        return None
    number = number.astype(np.float64)
    if has(node, Tag.SUM):
        return Normal(number if op(node) == "Sub" else -number)
    is_usable = number.all() and (op(node) == "Mul" or not index)
    return Normal(0.0, number if op(node) == "Div" else 1 / number) if is_usable else None


def thresholds(value: ir.Value, analysis: Analysis) -> Iterator[float]:
    """Numbers on both sides of each constant that an input is compared with."""
    is_float = analysis.info(value).dtype.is_floating_point()
    for node, index in _uses(value, _MOVERS | tagged(Tag.REDUCTION) | {"Abs"}):
        numbers = analysis.constant(operand(node, 1 - index)) if has(node, Tag.COMPARISON) else None
        if numbers is not None and numbers.dtype.kind in "iuf":
            for number in np.unique(numbers)[:_LARGEST_LIST].tolist():
                step = 1 + abs(number) / 2 if is_float else 1
                yield from (number, number + step, number - step)[: 2 if op(node) == "Equal" else 3]


def table_length(value: ir.Value, analysis: Analysis) -> int | None:
    """The length of what an input indexes, if it is a list of indices."""
    lookups = [n for n, index in _uses(value, tagged(Tag.LAYOUT)) if (op(n), index) == ("Gather", 1)]
    shapes = (analysis.shape(required(node)) for node in lookups if not attribute(node, "axis"))
    return min((shape[0] for shape in shapes if shape and isinstance(shape[0], int)), default=None)


def is_mask(value: ir.Value, analysis: Analysis) -> bool:
    """Whether an input is meant to hold zeros and ones, as a transformer's attention mask is."""
    is_integer = analysis.info(value).dtype.is_integer()
    if is_integer and re.search(r"(?<![a-z])mask(?![a-z])", str(value.name).lower()):
        return True
    for node, index in _uses(value, _MOVERS):
        if is_integer and op(node) == "Cast" and attribute(node, "to") == ir.DataType.BOOL:
            return True
        if op(node) == "Sub" and _other_number(node, index, analysis) == 1:
            factors = [_other_number(*use, analysis) for use in _uses(node.outputs[0], _MOVERS) if op(use[0]) == "Mul"]
            if (is_integer and index == 1) or any(abs(factor or 0) >= _MASKING for factor in factors):
                return True
    return False


def _uses(value: ir.Value, through: frozenset[str]) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that read a tensor's numbers, directly or `through` some operators, and as which input."""
    waiting = [value]
    for value in waiting:
        for node, index in reads(value):
            yield node, index
            if op(node) in through and not index:
                waiting.append(node.outputs[0])


def _other_number(node: ir.Node, index: int, analysis: Analysis) -> float | None:
    """The other operand of a binary operator, if it is one constant number."""
    number = analysis.constant(operand(node, 1 - index))
    return float(number.item()) if number is not None and number.size == 1 else None
