"""How channels, and their value ranges, pass elementwise operators and normalizations."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.channels import ValueRange
from bnfold.graph.inference.evaluator import Kernel, find_kernel
from bnfold.graph.nodes import attribute, op, required
from bnfold.graph.signature import Signature
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.channels.region import Channels, Region

# Where Abs and the rectifiers, Gelu, Mish, Swish and HardSwish change between falling and rising.
_TURNING_POINTS = (0.0, -0.7518, -1.1924, -1.2785, -1.5)


def elementwise(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    analysis, precision = region.model.analysis, region.model.precision(required(node))
    if op(node) in ("Clip", "Div", "Pow") and not all(map(analysis.is_constant, filter(None, node.inputs[1:]))):
        raise Blocked("has a bound, a divisor or an exponent that is computed at run time")
    if op(node) == "Swish" and attribute(node, "alpha", 1.0) != 1:
        raise Blocked("turns at another point")
    dtype = ir.DataType.DOUBLE if precision.dtype == np.float64 else ir.DataType.FLOAT
    if not (kernel := find_kernel(analysis.opset, Signature.of(node), tuple(value and dtype for value in node.inputs))):
        raise Blocked("cannot be computed ahead of time")
    operands = [_operand(region, node, index, x) if value else None for index, value in enumerate(node.inputs)]
    if op(node) == "Pow" and operands[1] and operands[1].radius.any():
        raise Blocked("has exponents that vary within a channel")
    return [x._replace(range=_result(kernel, operands, x.numbers.size).within(precision))]


def _operand(region: Region, node: ir.Node, index: int, x: Channels) -> ValueRange:
    if (constant := region.model.analysis.constant(value := required(node, index))) is None:
        if (other := region.channels(value, x.axis)) is None:
            return ValueRange.unbounded(1, region.model.precision(value))
        region.tie(x.numbers, other.numbers)
        return other.range
    if not constant.size:
        raise Blocked("has an empty operand")
    if constant.ndim < -x.axis or constant.shape[x.axis] == 1:
        return ValueRange(np.array(constant.min(), np.float64), np.array(constant.max(), np.float64))
    narrow_input(region, node, index, x.axis, x.numbers)
    rows = np.moveaxis(constant, x.axis, 0).reshape(x.numbers.size, -1).astype(np.float64)
    return ValueRange(rows.min(axis=1), rows.max(axis=1))


def _result(kernel: Kernel, operands: list[ValueRange | None], channels: int) -> ValueRange:
    """Run the operator on the ends of its operands' ranges, and on the turning points between them."""
    points = np.array([-np.inf, np.inf, *_TURNING_POINTS])[:, None]
    inputs = [each and (np.clip(points, *each) if each.radius.any() else each.low) for each in operands]
    inputs[0] = np.broadcast_to(np.asarray(inputs[0]), (len(points), channels))
    # Two operands are tried in every pairing. Where there are more, the result rises with each.
    if len(inputs) == 2 and inputs[1] is not None and inputs[1].ndim == 2:
        inputs[1] = inputs[1][:3, None]
    results = kernel(inputs)[0].reshape(-1, channels).astype(np.float64)
    return ValueRange(results.min(axis=0), results.max(axis=0))


def batchnorm(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    norm = region.model.norm(node)
    if norm.axis != x.axis:
        raise Blocked("has its channels on another axis")
    scale, shift = (np.broadcast_to(part, x.numbers.size) for part in norm.transform.channels(x.axis, x.numbers.size))

    def narrow(kept: Array, edit: Edit) -> None:
        if not (own := kept[x.numbers]).all():
            transform = along(x.axis, scale[own], shift[own])
            edit.parameters[node] = replace(norm, transform=transform, mean=norm.mean[own], variance=norm.variance[own])

    region.narrowings.append(narrow)
    ends = np.sort(scale * np.stack(x.range) + shift, axis=0)
    return [x._replace(range=ValueRange(*ends).within(region.model.precision(node.outputs[0])))]


def instance_norm(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    analysis = region.model.analysis
    scale, bias = map(analysis.constant, node.inputs[1:])
    if scale is None or bias is None or x.axis != 1 - len(analysis.shape(required(node)) or ()):
        raise Blocked("has its channels on another axis, or parameters that are not constant")
    if not scale.shape == bias.shape == x.numbers.shape:
        raise Blocked("has parameters of the wrong length")
    for index in (1, 2):
        narrow_input(region, node, index, -1, x.numbers)
    radius = 2 * x.range.radius / np.sqrt(attribute(node, "epsilon", 1e-5)) * np.abs(scale)
    return [x._replace(range=ValueRange.around(bias, radius).within(region.model.precision(node.outputs[0])))]


def narrow_input(region: Region, node: ir.Node, index: int, axis: int, numbers: Array) -> None:
    """A constant with one entry for each channel loses those of the channels that go."""
    read = region.model.analysis.recipe(required(node, index))

    def narrow(kept: Array, edit: Edit) -> None:
        if not kept[numbers].all():
            narrower = read().compress(kept[numbers], axis)
            edit.inputs[node, index] = narrower.astype(np.float64) if narrower.dtype.kind == "f" else narrower

    region.narrowings.append(narrow)
