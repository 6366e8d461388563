"""How channels pass operators that treat each by itself."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.channels import Levels
from bnfold.graph.analysis.evaluator import Kernel, find_kernel
from bnfold.graph.nodes import attribute, op, required
from bnfold.graph.operators import Operator
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.shrink.channels.region import Channels, Region

# None of these is steep anywhere, so that a small change in its input stays small.
ELEMENTWISE = frozenset(
    """Abs Add Celu Clip Div Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Max Mean Min Mish Mul PRelu Pow Relu Selu
    Sigmoid Softplus Softsign Sub Sum Swish Tanh""".split()
)
_MOST_OPERANDS = 32
_MARGIN = 1e4  # an activation counts as flat only if it is so for inputs that stray this many times as far


def elementwise(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    analysis = region.model.analysis
    divisor = analysis.constant(node.inputs[1]) if op(node) in ("Div", "Pow") else np.ones(1)
    if divisor is None or (op(node) == "Pow" and (divisor < 1).any()):
        raise Blocked("is steep in places")
    if op(node) == "Clip" and not all(map(analysis.is_constant, filter(None, node.inputs[1:]))):
        raise Blocked("has bounds that are computed at run time")
    if len(node.inputs) > _MOST_OPERANDS:
        raise Blocked("has too many operands to try each")
    types = tuple(value and ir.DataType.FLOAT for value in node.inputs)
    if not (kernel := find_kernel(analysis.opset, Operator.of(node), types)):
        raise Blocked("cannot be computed ahead of time")
    operands = [_operand(region, node, index, x) if value else None for index, value in enumerate(node.inputs)]
    return [x._replace(levels=_result(kernel, operands, x.numbers.size))]


def _operand(region: Region, node: ir.Node, index: int, x: Channels) -> Levels:
    if (constant := region.model.analysis.constant(value := required(node, index))) is None:
        if (other := region.channels(value, x.axis)) is None:
            return Levels(np.zeros(1), np.ones(1))
        region.tie(x.numbers, other.numbers)
        return other.levels
    if constant.ndim < -x.axis or constant.shape[x.axis] == 1:
        low, high = (np.array(end, np.float64) for end in (constant.min(), constant.max()))
    else:
        narrow_input(region, node, index, x.axis, x.numbers)
        rows = np.moveaxis(constant, x.axis, 0).reshape(x.numbers.size, -1).astype(np.float64)
        low, high = rows.min(axis=1), rows.max(axis=1)
    return Levels(np.where(low == high, low, (low + high) / 2), np.where(low == high, 0, (high - low) / 2))


def _result(kernel: Kernel, operands: list[Levels | None], count: int) -> Levels:
    """Run the operator at its operands' levels, and see how far the result moves as they stray."""
    varying = {index: each for index, each in enumerate(operands) if each and each.spread.any()}
    alone = np.eye(len(varying))
    # Each row is one trial: all operands stray together, then each alone, then each a long way. So one run does all.
    moves = np.concatenate([np.ones((1, len(varying))), alone, _MARGIN * alone])
    steps = dict(zip(varying, np.concatenate([0 * moves[:1], moves, -moves]).T[..., None], strict=True))
    inputs = [
        each and (each.level + steps[i] * each.spread if i in steps else each.level) for i, each in enumerate(operands)
    ]
    inputs[0] = np.broadcast_to(np.asarray(inputs[0]), (1 + 2 * len(moves), count))
    level, *trials = kernel(inputs)[0].astype(np.float64)
    moved = np.abs(trials - level).reshape(2, len(moves), count).max(axis=0)
    near, far = np.split(moved, [1 + len(varying)])
    capped = (np.minimum(distance, each.spread) for distance, each in zip(far, varying.values(), strict=True))
    return Levels(level, np.max([*near, *capped], axis=0))


def batchnorm(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    norm = region.model.norm(node)
    if norm.axis != x.axis:
        raise Blocked("has its channels on another axis")
    scale, shift = (np.broadcast_to(part, x.numbers.size) for part in norm.map.channels(x.axis, x.numbers.size))

    def narrow(kept: Array, edit: Edit) -> None:
        if not (own := kept[x.numbers]).all():
            step = along(x.axis, scale[own], shift[own])
            edit.parameters[node] = replace(norm, map=step, mean=norm.mean[own], variance=norm.variance[own])

    region.narrowings.append(narrow)
    return [x._replace(levels=Levels(scale * x.levels.level + shift, np.abs(scale) * x.levels.spread))]


def instance_norm(region: Region, node: ir.Node, x: Channels) -> list[Channels]:
    analysis = region.model.analysis
    scale, bias = map(analysis.constant, node.inputs[1:])
    if scale is None or bias is None or x.axis != 1 - len(analysis.shape(required(node)) or ()):
        raise Blocked("has its channels on another axis, or parameters that are not constant")
    if not scale.shape == bias.shape == x.numbers.shape:
        raise Blocked("has parameters of the wrong length")
    for index in (1, 2):
        narrow_input(region, node, index, -1, x.numbers)
    spread = np.minimum(x.levels.spread / np.sqrt(attribute(node, "epsilon", 1e-5)), 1) * np.abs(scale)
    return [x._replace(levels=Levels(bias.astype(np.float64), spread))]


def narrow_input(region: Region, node: ir.Node, index: int, axis: int, numbers: Array) -> None:
    """A constant with one entry for each channel loses those of the channels that go."""
    read = region.model.analysis.recipe(required(node, index))

    def narrow(kept: Array, edit: Edit) -> None:
        if not kept[numbers].all():
            edit.inputs[node, index] = read().compress(kept[numbers], axis).astype(np.float64)

    region.narrowings.append(narrow)
