"""Weights that can absorb a transform, outside ordinary layers: a recurrent node's, and a MatMul's on the left."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import fixed
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.window import Taps, Window
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import op, operand, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.low_precision import is_low_precision, quantizer_of


def data_index(analysis: Analysis, node: ir.Node) -> int:
    """Which of a layer's first two inputs is its data. The other is its weights."""
    is_left = op(node) == "MatMul" and analysis.is_constant(node.inputs[0])
    return int(is_left and not analysis.is_constant(node.inputs[1]) and quantizer_of(node) is None)


def weights_of(analysis: Analysis, node: ir.Node) -> ir.Value:
    return required(node, 1 - data_index(analysis, node))


def is_projection(analysis: Analysis, node: ir.Node) -> bool:
    return has(node, Tag.RECURRENT) or bool(data_index(analysis, node))


def read_projection(analysis: Analysis, node: ir.Node) -> Linear:
    """For a recurrent node, this is the part that applies to its input, for all gates and directions at once."""
    weight = weights_of(analysis, node)
    if not analysis.is_constant(weight):
        raise Blocked("has weights that are not constant", Cause.VARIABLE)
    stored, shape = analysis.recipe(weight), fixed(analysis.shape(weight)) or ()
    if len(shape) != (3 if has(node, Tag.RECURRENT) else 2) or 0 in shape:
        raise Blocked(f"has weights of shape {list(shape)}")
    if has(node, Tag.RECURRENT):
        view, window = (1, shape[0] * shape[1], shape[2]), Window(())
        return Linear(Weights(lambda: stored().reshape(view), view), window, _biases(analysis, node)[:, 0].ravel())
    if len(analysis.shape(required(node, 1)) or ()) < 2:
        raise Blocked("has an input that may be a vector", Cause.DYNAMIC)
    if is_low_precision(analysis, weight):
        raise Blocked("has low-precision weights on the left, which would make the file larger", Cause.LARGER)
    # It mixes rows, as a pointwise convolution along the last axis does.
    return Linear(Weights(lambda: stored()[None, ..., None], (1, *shape, 1)), Window((Taps(),)), np.zeros(shape[0]))


def recurrent_bias(analysis: Analysis, node: ir.Node, layer: Linear) -> Array:
    """The input B that a recurrent node needs to hold this layer."""
    biases = _biases(analysis, node)
    biases[:, 0] = layer.bias.reshape(len(biases), -1)
    return biases.reshape(len(biases), -1)


def _biases(analysis: Analysis, node: ir.Node) -> Array:
    """For each direction, those of the input and those of the state."""
    directions, gates, _ = fixed(analysis.shape(required(node, 1))) or ()
    if (value := operand(node, 3)) is None:
        return np.zeros((directions, 2, gates))
    if (biases := analysis.constant(value)) is None or biases.shape != (directions, 2 * gates):
        raise Blocked("has a bias that is not constant, or does not suit its weights", Cause.VARIABLE)
    return biases.astype(np.float64).reshape(directions, 2, gates)
