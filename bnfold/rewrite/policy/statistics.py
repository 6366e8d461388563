"""Activation statistics without data: what the BatchNorms around a tensor imply about its mean and deviation."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, median
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.int8 import rectified
from bnfold.algebra.norm import Norm
from bnfold.graph.nodes import BATCHNORM, op, readers, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView
from bnfold.rewrite.propagate import across, can_cross

_FARTHEST = 8  # nodes
_WIDEST = 16  # inputs of a Concat, each of which may ask about all the others


class Statistics(NamedTuple):
    transform: Affine = IDENTITY  # its scale is each channel's deviation, and its shift the mean
    is_guess: bool = True  # no BatchNorm stands behind it


def statistics_of(model: ModelView, value: ir.Value, hops: int = _FARTHEST) -> Statistics:
    if norm := _norm_with_statistics(model, node := value.producer()):
        return Statistics(norm.output_statistics, is_guess=False)
    for reader in readers(value):
        if norm := _norm_with_statistics(model, reader):
            return Statistics(norm.input_statistics, is_guess=False)
    with suppress(Blocked):
        if node is not None and hops:
            return _after(model, node, value.index() or 0, hops - 1)
    return Statistics()


def expected_size(model: ModelView, value: ir.Value) -> float | None:
    """A tensor's typical magnitude, as implied by the BatchNorm or the scales after it, if there are any."""
    gain = 1.0
    with suppress(Blocked):
        for _ in range(_FARTHEST):
            if (node := sole_reader(value)) is None or not (can_cross(node) or op(node) == BATCHNORM):
                break
            if norm := _norm_with_statistics(model, node):
                return median(norm.input_sizes) / gain
            if found := model.affine_of(node):
                gain *= float(abs(found.transform.scale).max()) or 1
            value = node.outputs[0]
    return 1 / gain if gain > 1 else None


def least_size(model: ModelView, value: ir.Value, hops: int = _FARTHEST) -> float:
    """The magnitude of the constants added into a tensor, which sets a floor on its rounding error."""
    node = value.producer()
    if (constant := model.analysis.constant(value)) is not None:
        return float(abs(constant).max(initial=0))
    with suppress(Blocked):
        if node is not None and has(node, Tag.LAYER):
            return float(abs(model.linear(node).bias).max())
        if node is not None and op(node) == BATCHNORM:
            return float(abs(model.norm(node).transform.shift).max())
    if node is None or not hops or not has(node, Tag.SUM, Tag.LAYOUT, Tag.POOL):
        return 0.0
    terms = node.inputs if has(node, Tag.SUM) else node.inputs[:1]
    return max(least_size(model, term, hops // len(terms) if terms[1:] else hops - 1) for term in terms if term)


def _norm_with_statistics(model: ModelView, node: ir.Node | None) -> Norm | None:
    with suppress(Blocked):
        if node is not None and op(node) == BATCHNORM and (norm := model.norm(node)).has_statistics:
            return norm
    return None


def _after(model: ModelView, node: ir.Node, output: int, hops: int) -> Statistics:
    """Those of a node's output, from those of its inputs."""
    if found := model.affine_of(node):
        source = statistics_of(model, required(node, found.operand), hops)
        if not source.is_guess:
            return Statistics(source.transform.then(found.transform), is_guess=False)
        # A model scales a tensor to bring it to a standard size. Pixels have a mean of about twice their deviation.
        only_shifts = np.allclose(found.transform.scale, 1, atol=0.01)
        return Statistics(Affine(max(1, abs(found.transform.shift).mean() / 2)) if only_shifts else IDENTITY)
    if not can_cross(node) or len(node.inputs) > _WIDEST or not model.is_editable(node):
        return Statistics()
    operands = node.inputs if op(node) == "Concat" else node.inputs[:1]
    sources = [statistics_of(model, value, hops // len(operands)) for value in operands if value]
    transforms = [Affine(abs(source.transform.scale), source.transform.shift) for source in sources]
    is_guess = all(source.is_guess for source in sources)
    if op(node) == "Relu":
        return Statistics(rectified(transforms[0]), is_guess)
    moved = across(model, node, dict(enumerate(transforms)))
    return Statistics(moved[output], is_guess) if output in moved else Statistics()
