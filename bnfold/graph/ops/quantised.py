"""Weights that come from DequantizeLinear. The integers never change, so a map can only go into their scales."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear
from bnfold.algebra.precision import Precision
from bnfold.graph.analysis import Analysis
from bnfold.graph.editor import Editor
from bnfold.graph.nodes import attribute, op, operand, required


def quantiser_of(layer: ir.Node, index: int = 1) -> ir.Node | None:
    producer = value.producer() if (value := operand(layer, index)) else None
    return producer if op(producer) == "DequantizeLinear" else None


def dequantised(analysis: Analysis, quantiser: ir.Node) -> Callable[[], Array]:
    if not all(analysis.is_constant(value) for value in quantiser.inputs if value) or quantiser in analysis.invalid:
        raise Blocked("has weights that are quantised at run time", Cause.QUANTISED)
    integers, scale = analysis.recipe(required(quantiser)), _scale(analysis, quantiser)
    if attribute(quantiser, "block_size") or scale.ndim > 1:
        raise Blocked("has weights that are quantised in blocks", Cause.QUANTISED)
    zero = analysis.constant(operand(quantiser, 2))
    shape = [1] * len(analysis.shape(required(quantiser)) or ())
    if scale.size > 1:
        shape[attribute(quantiser, "axis", 1)] = -1
    offset = 0.0 if zero is None else zero.astype(np.float32).reshape(shape)
    return lambda: (integers().astype(np.float32) - offset) * scale.reshape(shape)


def check(analysis: Analysis, quantiser: ir.Node, layer: Linear, output_axis: int, precision: Precision) -> None:
    """Make sure that the layer's scales can be stored in the quantiser's, in the form that integer kernels take."""
    scale = _scale(analysis, quantiser)
    if (layer.in_scale != 1).any():
        raise Blocked("has quantised weights, which cannot take a scale on their inputs", Cause.QUANTISED)
    rank = len(layer.weights.shape) - 1
    per_channel = scale.size == layer.outputs and attribute(quantiser, "axis", 1) % rank == output_axis
    if not per_channel and (layer.out_scale != layer.out_scale[0]).any():
        raise Blocked("has quantised weights without a scale for each output channel", Cause.QUANTISED)
    scale = _rescaled(scale, layer)
    if not ((scale >= np.finfo(precision.dtype).tiny) & (scale <= np.finfo(precision.dtype).max)).all():
        raise Blocked("has quantised weights, whose scales must stay positive and in range", Cause.QUANTISED)


def rescale(editor: Editor, node: ir.Node, quantiser: ir.Node, layer: Linear, precision: Precision) -> None:
    """Give the layer a quantiser of its own, as the old one may serve others."""
    copy = editor.add_node(node, "DequantizeLinear", quantiser.inputs, like=quantiser)
    editor.set_array(copy, 1, _rescaled(_scale(editor.analysis, quantiser), layer), precision)
    editor.analysis.learn(copy)
    editor.set_input(node, 1, copy.outputs[0])


def _scale(analysis: Analysis, quantiser: ir.Node) -> Array:
    return analysis.recipe(required(quantiser, 1))().astype(np.float64)


def _rescaled(scale: Array, layer: Linear) -> Array:
    return np.asarray(scale * (layer.out_scale if layer.out_scale.size == scale.size > 1 else layer.out_scale[0]))
