"""How long each operation takes in float and in int8, in nanoseconds.

Choosing by this model, and not by timing, makes the same call give the same file. The numbers are from
onnxruntime 1.32's profiler, on one thread of an AMD EPYC (Zen 5) with AVX-512 VNNI. Without VNNI, dense products gain
2x and not 3.5x. `python -m benchmarks.kernels` times the same kernels on any CPU.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from bnfold.algebra.linear import Linear
from bnfold.algebra.statistics import Statistics
from bnfold.graph.nodes import op
from bnfold.graph.operators import Tag, has
from bnfold.quantization.operations import Kind, Operation

# QLinearConv has fast kernels only for multiples of these. A 5x5 depthwise Conv on 28x28 takes 121 us with 72 channels
# and 48 us with 80. A first 3x3 Conv on 224x224 takes 568 us with 3 input channels and 155 us with 4.
DEPTHWISE_CHANNELS = 16
_DENSE_CHANNELS = 4


@dataclass(frozen=True)
class Time:
    in_float: float
    in_int8: float

    def __mul__(self, count: float) -> "Time":
        return Time(self.in_float * count, self.in_int8 * count)

    def __add__(self, other: "Time") -> "Time":
        return Time(self.in_float + other.in_float, self.in_int8 + other.in_int8)


_NODE = Time(1000, 1500)  # to start a kernel
# Layers. Each comment has the measurement behind the number, in float and then in int8.
_PRODUCT = Time(0.0098, 0.0028)  # per multiplication. 3x3 Conv, 64 to 64 channels on 56x56: 1136 us and 321 us
_RESULT = Time(0.03, 0.08)  # per output value. 1x1 Conv, 16 to 96 channels on 112x112: 218 us and 157 us
_WEIGHT = Time(0.06, 0.015)  # per weight read from memory, which is most of the time of a Gemm on one row
_UNFOLDING = Time(0, 28)  # per position and group, where int8 has to copy each window (im2col) first
_NARROW_PRODUCT = Time(0.05, 0)  # extra in float, for groups of under 8 channels: 253 us with 32 groups of 4 on 28x28
_DEPTHWISE_TAP = Time(0.016, 0.02)  # 240 channels on 28x28: 3x3 takes 46 us and 49 us, and 5x5 86 us and 108 us
_DEPTHWISE_RESULT = Time(0.09, 0.1)  # per output value. On the same tensor, 1x1 takes 22 us and 21 us
_UNALIGNED = 3  # times as long in int8, if the channels are no multiple of DEPTHWISE_CHANNELS
_FEW_CHANNELS = 1.6  # the same for under 64 channels: 3x3 on 32 channels of 112x112 takes 64 us and 175 us
# Other operations, per value, measured on 240 channels of 28x28. In float, a Conv often absorbs an Add or a HardSwish.
_ELEMENT = {
    Kind.ADD: Time(0.08, 0.13),
    Kind.GATE: Time(0.15, 0.28),
    Kind.SWISH: Time(0.1, 0.4),
    Kind.MEAN: Time(0.13, 0.05),
    Kind.MOVE: Time(0.12, 0.04),
}
# These two were measured with AVX2 alone, and scaled by what the two CPUs take for a QLinearMul and a float Conv.
_SILU = Time(0.2, 0.68)  # in int8 a depthwise Conv, a table look-up and a product
_RESIZE = Time(0.15, 0.8)  # onnxruntime's fast path for nearest neighbors needs the channels first

# For each value of a tensor that passes between float and int8.
CONVERSION = 0.15  # QuantizeLinear takes 0.08 and DequantizeLinear 0.12, and 0.05 to put the channels last or first
RELAYOUT = 0.11  # more at a float Conv, which wants its channels in blocks
RESCALING = 0.13  # more at a border, for a Mul by a number for each channel
UNFUSING = 0.2  # more for a float HardSwish after an int8 Conv, as it is then two passes of its own
CONVERSION_NODE = 1000  # once for each such tensor, to start the kernel


def time_of(operation: Operation, statistics: Mapping[ir.Value, Statistics]) -> Time:
    if operation.layer:
        time = _layer_time(operation.layer, statistics[operation.outputs[0]].positions)
        if op(operation.node) == "BatchNormalization" and operation.ceiling:  # in float the Relu is a pass of its own
            time += Time(0.1, 0) * elements(statistics[operation.outputs[0]])
        return _NODE + time
    if has(operation.node, Tag.RESHAPE):
        return Time(0, 0)
    largest = max(elements(statistics[value]) for value in operation.quantized)
    special = {"Sigmoid": _SILU, "Resize": _RESIZE}
    return _NODE + special.get(operation.node.op_type, _ELEMENT[operation.kind]) * largest


def elements(statistics: Statistics) -> float:
    return statistics.positions * statistics.mean.size


def _layer_time(layer: Linear, positions: float) -> Time:
    taps, inputs = math.prod(layer.window.kernel), layer.weights.shape[2]
    if layer.groups == layer.inputs == layer.outputs > 1:
        time = (_DEPTHWISE_RESULT + _DEPTHWISE_TAP * taps) * (positions * layer.outputs)
        factor = _UNALIGNED if layer.groups % DEPTHWISE_CHANNELS else _FEW_CHANNELS if layer.groups < 64 else 1
        return Time(time.in_float, time.in_int8 * factor)
    time = _PRODUCT * layer.cost + _RESULT * layer.outputs
    if layer.groups > 1 or (taps > 1 and inputs % _DENSE_CHANNELS):
        time += _UNFOLDING * layer.groups
    if layer.groups > 1 and inputs < 8:
        time += _NARROW_PRODUCT * layer.cost
    return time * positions + _WEIGHT * layer.cost
