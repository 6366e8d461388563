"""Nodes that are a per-channel map: BatchNorm, and arithmetic with a constant."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import Precision
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import attribute, describe, op, operand, required

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
SIGNS = {"Identity": IDENTITY, "Dropout": IDENTITY, "Neg": Affine(-1.0)}
_PARAMETERS = ("gamma", "beta", "mean", "variance")


class MapNode(NamedTuple):
    """A node's map, and which of its inputs it applies to."""

    map: Affine
    operand: int


def is_per_position(analysis: Analysis, node: ir.Node) -> bool:
    """MXNet writes spatial=0 on ordinary BatchNorms too."""
    ranks = {len(analysis.shape(value) or ()) for value in node.inputs[1:] if value}
    return attribute(node, "spatial", 1) == 0 and ranks != {1}


def check_norm(analysis: Analysis, node: ir.Node) -> None:
    """Refuse a BatchNorm that no runtime could run."""
    if len(node.inputs) != 5 or not all(node.inputs) or not node.outputs:
        raise BadInput(f"{describe(node)} does not have five inputs and an output")
    if is_per_position(analysis, node):
        return
    shape = analysis.shape(required(node)) or ()
    channels = shape[1] if len(shape) > 1 and isinstance(shape[1], int) else None
    for name, value in zip(_PARAMETERS, filter(None, node.inputs[1:]), strict=True):
        if analysis.is_constant(value) and (found := analysis.shape(value)) is not None:
            if found != (channels or (found or (1,))[0] or 1,):
                expected = f"its input has {channels} on axis 1" if channels else "it must be a vector"
                raise BadInput(f"{describe(node)} has a {name} of the wrong length: {list(found)}, where {expected}")
            channels = found[0] if isinstance(found[0], int) else None


def read_norm(analysis: Analysis, node: ir.Node) -> Norm:
    if attribute(node, "training_mode"):
        raise Blocked("is in training mode, where it uses each batch's statistics", Cause.TRAINING)
    if any(output.name for output in node.outputs[1:]):
        raise Blocked("has the extra outputs of training mode", Cause.TRAINING)
    if is_per_position(analysis, node):
        raise Blocked("has statistics for each position (spatial=0), not for each channel")
    arrays = []
    for name, value in zip(_PARAMETERS, filter(None, node.inputs[1:]), strict=True):
        if (array := analysis.constant(value)) is None:
            if op(value.producer()) == "DequantizeLinear":
                raise Blocked(f"has a quantized {name}", Cause.QUANTIZED)
            cause = "is an input of the graph that callers can set" if value.is_graph_input() else "is not constant"
            raise Blocked(f"has a {name} that {cause}", Cause.VARIABLE)
        arrays.append(array)
    gamma, beta, mean, variance = parameters = np.array(arrays, np.float64)
    if not np.isfinite(parameters).all():
        raise Blocked("has NaN or infinite parameters", Cause.DAMAGED)
    epsilon = attribute(node, "epsilon", float(np.float32(1e-5)))
    if not (variance.size and variance.min() + epsilon > 0):
        raise Blocked("has a negative variance, or zero with no epsilon", Cause.DAMAGED)
    if len(shape := analysis.shape(required(node)) or ()) < 2:
        raise Blocked("has an input of unknown rank", Cause.DYNAMIC)
    return Norm.of(gamma, beta, mean, variance, epsilon, axis=1 - len(shape))


def write_norm(editor: Editor, node: ir.Node, norm: Norm, precision: Precision) -> None:
    for index, values in enumerate(norm.arrays(precision.dtype), start=1):
        editor.set_array(node, index, values, precision)


def read_sign(analysis: Analysis, node: ir.Node) -> MapNode | None:
    """The map of a node that passes its input on, or negates it."""
    if op(node) not in SIGNS:
        return None
    training = operand(node, 2)
    is_training = training and not (analysis.is_constant(training) and not np.any(analysis.constant(training)))
    return None if is_training else MapNode(SIGNS[op(node)], 0)


def read_arithmetic(analysis: Analysis, node: ir.Node) -> MapNode | None:
    """The map of a node that combines a tensor with one number, or with one for each channel."""
    if op(node) not in ARITHMETIC or len(node.inputs) != 2:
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
            step = Affine(shift=constant)
        case "Sub":
            step = Affine(-1.0, constant) if index else Affine(shift=-constant)
        case kind:
            step = Affine(constant if kind == "Mul" else 1 / constant)
    return MapNode(step, index) if constant.size and step.is_finite else None
