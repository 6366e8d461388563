"""Nodes other than BatchNorm that only scale and shift a tensor: arithmetic with a constant, and changes of sign."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import op, operand
from bnfold.graph.operators import Tag, has

SIGNS = {"Identity": IDENTITY, "Dropout": IDENTITY, "Neg": Affine(-1.0)}


class AffineNode(NamedTuple):
    """A node's transform, and which of its inputs it applies to."""

    transform: Affine
    operand: int


def read_sign(analysis: Analysis, node: ir.Node) -> AffineNode | None:
    """The transform of a node that passes its input on, or negates it."""
    if op(node) not in SIGNS:
        return None
    training = operand(node, 2)
    is_training = training and not (analysis.is_constant(training) and not np.any(analysis.constant(training)))
    return None if is_training else AffineNode(SIGNS[op(node)], 0)


def read_arithmetic(analysis: Analysis, node: ir.Node) -> AffineNode | None:
    """The transform of a node that combines a tensor with one number, or with one for each channel."""
    if not has(node, Tag.ARITHMETIC) or len(node.inputs) != 2:
        return None
    index = int(analysis.is_constant(node.inputs[0]))
    x, other = node.inputs[index], node.inputs[1 - index]
    if (
        not (x and other)
        or analysis.is_constant(x)
        or not analysis.is_constant(other)
        or (op(node), index) == ("Div", 1)
    ):
        return None
    shape, dims = analysis.shape(x), analysis.shape(other) or ()
    if (
        len(dims) > len(shape or ())
        or len(dims) - dims.count(1) > 1
        or not analysis.info(other).dtype.is_floating_point()
    ):
        return None
    constant = analysis.recipe(other)().astype(np.float64)
    if not all(n in (1, size) for n, size in zip(dims[::-1], (shape or ())[::-1], strict=False)):
        return None
    match op(node):
        case "Add":
            transform = Affine(shift=constant)
        case "Sub":
            transform = Affine(-1.0, constant) if index else Affine(shift=-constant)
        case kind:
            transform = Affine(constant if kind == "Mul" else 1 / constant)
    return AffineNode(transform, index) if constant.size and transform.is_finite else None
