"""Weights that are stored in low precision. The stored numbers never change, so a transform goes into their scales."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.precision import Precision
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import attribute, op, operand, required

_NEGLIGIBLE_BYTES = 1024


def is_low_precision(analysis: Analysis, value: ir.Value) -> bool:
    """Whether a constant is stored in a smaller type, such as int8 behind a Cast, or made from far fewer numbers."""
    if value.producer() is None:
        return False
    sizes = {source: analysis.info(source).nbytes for source in stored_sources(analysis, value, lambda _: True)}
    saved = analysis.info(value).nbytes - sum(sizes.values())
    bulk = max(sizes, key=sizes.__getitem__, default=value)
    return saved > (_NEGLIGIBLE_BYTES if analysis.info(bulk).dtype == analysis.info(value).dtype else 0)


def stored_sources(analysis: Analysis, value: ir.Value, follows: Callable[[ir.Value], bool]) -> Iterator[ir.Value]:
    """The stored tensors behind a constant."""
    reached = [value]
    for each in filter(follows, reached):
        if (node := each.producer()) is None or op(node) == "Constant":
            yield each
        else:
            reached += {x: None for x in node.inputs if x and analysis.is_constant(x) and x not in reached}


def quantizer_of(layer: ir.Node, index: int = 1) -> ir.Node | None:
    producer = value.producer() if (value := operand(layer, index)) else None
    return producer if op(producer) == "DequantizeLinear" else None


def dequantized(analysis: Analysis, quantizer: ir.Node) -> Callable[[], Array]:
    if not all(analysis.is_constant(value) for value in quantizer.inputs if value) or quantizer in analysis.invalid:
        raise Blocked("has weights that are quantized at run time", Cause.QUANTIZED)
    integers, scale = analysis.recipe(required(quantizer)), _numbers(analysis, quantizer, 1)
    if attribute(quantizer, "block_size") or scale.ndim > 1:
        raise Blocked("has weights that are quantized in blocks", Cause.QUANTIZED)
    zero = analysis.constant(operand(quantizer, 2))
    shape = [1] * len(analysis.shape(required(quantizer)) or ())
    if scale.size > 1:
        shape[attribute(quantizer, "axis", 1)] = -1
    offset = 0.0 if zero is None else zero.astype(np.float32).reshape(shape)
    return lambda: (integers().astype(np.float32) - offset) * scale.reshape(shape)


@dataclass(frozen=True, eq=False)
class LowPrecision(Weights):
    """Weights behind DequantizeLinear, or behind a Cast and perhaps a Mul, as the graph gives them now."""

    output_axis: int

    def check(self, analysis: Analysis, node: ir.Node, layer: Linear, precision: Precision) -> None:
        """Make sure that the layer's scales can be stored beside these weights."""
        if quantizer := quantizer_of(node):
            scale, limits = self._quantizer_scale(analysis, quantizer, layer), np.finfo(precision.dtype)
            if not ((scale >= limits.tiny) & (scale <= limits.max)).all():
                raise Blocked("has quantized weights, whose scales must stay positive and in range", Cause.QUANTIZED)
        else:
            precision.check_array(self._source_and_scale(analysis, node, layer)[1])

    def write(self, editor: Editor, node: ir.Node, layer: Linear, precision: Precision) -> None:
        """Give the layer a scaling node of its own, as the old one may serve others."""
        if (layer.factor() == 1).all():
            return
        if quantizer := quantizer_of(node):
            scale = self._quantizer_scale(editor.analysis, quantizer, layer)
            scaler = editor.add_node(node, "DequantizeLinear", quantizer.inputs, like=quantizer)
        else:
            source, scale = self._source_and_scale(editor.analysis, node, layer)
            scaler = editor.add_node(node, "Mul", [source, None])
        editor.set_array(scaler, 1, scale, precision)
        editor.analysis.learn(scaler)
        editor.set_input(node, 1, scaler.outputs[0])

    def _quantizer_scale(self, analysis: Analysis, quantizer: ir.Node, layer: Linear) -> Array:
        """The new scale of a DequantizeLinear. It keeps its shape, as integer kernels take no other."""
        scale, rank = _numbers(analysis, quantizer, 1), len(self.shape) - 1
        if (layer.in_scale != 1).any():
            raise Blocked("has quantized weights, which cannot take a scale on their inputs", Cause.QUANTIZED)
        if (layer.out_scale == layer.out_scale[0]).all():
            return np.asarray(scale * layer.out_scale[0])
        if scale.size != layer.outputs or attribute(quantizer, "axis", 1) % rank != self.output_axis:
            raise Blocked("has quantized weights without a scale for each output channel", Cause.QUANTIZED)
        return np.asarray(scale * layer.out_scale)

    def _source_and_scale(self, analysis: Analysis, node: ir.Node, layer: Linear) -> tuple[ir.Value, Array]:
        """The operands of a Mul that gives the new weights. An existing Mul is merged in, if the scale stays small."""
        factor = layer.factor().swapaxes(1, 1 + self.output_axis)
        if len(factor) > 1:  # the stored weights have their groups within their first axis
            factor = np.broadcast_to(factor, (len(factor), self.shape[1 + self.output_axis], *factor.shape[2:]))
        factor, room = factor.reshape(-1, *factor.shape[2:]), max(layer.inputs, layer.outputs)
        if factor.size > room:
            raise Blocked("has low-precision weights, whose scales would make the file larger", Cause.LARGER)
        if (scaler := (weights := required(node, 1)).producer()) is not None and op(scaler) == "Mul":
            index = min((1, 0), key=lambda i: analysis.info(required(scaler, i)).nbytes)
            if np.broadcast(scale := _numbers(analysis, scaler, index), factor).size <= max(room, scale.size):
                return required(scaler, 1 - index), scale * factor
        return weights, factor


def _numbers(analysis: Analysis, node: ir.Node, index: int) -> Array:
    return analysis.recipe(required(node, index))().astype(np.float64)
