"""How large the numbers in a tensor are, as far as the BatchNorms and maps around it imply."""

from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, median
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.int8 import rectified
from bnfold.algebra.norm import Norm
from bnfold.graph.nodes import BATCHNORM, op, readers, required, sole_reader
from bnfold.graph.view import ModelView
from bnfold.rewrite.passes.fold_maps.rules import RULES, Site

_FARTHEST = 8  # nodes
_WIDEST = 16  # inputs of a Concat, each of which may ask about all the others


class Levels(NamedTuple):
    map: Affine = IDENTITY  # its scale is each channel's deviation, and its shift the mean
    is_guess: bool = True  # as no statistics stand behind it


def levels_of(model: ModelView, value: ir.Value, hops: int = _FARTHEST) -> Levels:
    if norm := _statistics(model, node := value.producer()):
        return Levels(norm.output_levels, is_guess=False)
    for reader in readers(value):
        if norm := _statistics(model, reader):
            return Levels(norm.input_levels, is_guess=False)
    with suppress(Blocked):
        if node is not None and hops:
            return _after(model, node, value.index() or 0, hops - 1)
    return Levels()


def expected_size(model: ModelView, value: ir.Value) -> float | None:
    """The size that the BatchNorm or the scales after a tensor are made for, if there are any."""
    gain = 1.0
    with suppress(Blocked):
        for _ in range(_FARTHEST):
            if (node := sole_reader(value)) is None or not (op(node) in RULES or op(node) == BATCHNORM):
                break
            if norm := _statistics(model, node):
                return median(norm.input_sizes) / gain
            if found := model.map_of(node):
                gain *= float(abs(found.map.scale).max()) or 1
            value = node.outputs[0]
    return 1 / gain if gain > 1 else None


def _statistics(model: ModelView, node: ir.Node | None) -> Norm | None:
    with suppress(Blocked):
        if node is not None and op(node) == BATCHNORM and (norm := model.norm(node)).has_statistics:
            return norm
    return None


def _after(model: ModelView, node: ir.Node, output: int, hops: int) -> Levels:
    if found := model.map_of(node):
        source = levels_of(model, required(node, found.operand), hops)
        if not source.is_guess:
            return Levels(source.map.then(found.map), is_guess=False)
        # A model scales a tensor to bring it to a standard size. Pixels have a mean of about twice their deviation.
        only_shifts = np.allclose(found.map.scale, 1, atol=0.01)
        return Levels(Affine(max(1, abs(found.map.shift).mean() / 2)) if only_shifts else IDENTITY)
    if op(node) not in RULES or len(node.inputs) > _WIDEST or not model.is_editable(node):
        return Levels()
    operands = node.inputs if op(node) == "Concat" else node.inputs[:1]
    sources = [levels_of(model, value, hops // len(operands)) for value in operands if value]
    maps = {index: Affine(abs(source.map.scale), source.map.shift) for index, source in enumerate(sources)}
    is_guess = all(source.is_guess for source in sources)
    if op(node) == "Relu":
        return Levels(rectified(maps[0]), is_guess)
    moved = RULES[op(node)](Site(model, node, True, nullcontext), maps).outputs
    return Levels(moved[output], is_guess) if output in moved else Levels()
