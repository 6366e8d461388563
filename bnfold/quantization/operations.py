"""The parts of a graph that runtimes have an int8 kernel for."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.combine import identity
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import BATCHNORM, attribute, op, operand, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.layers import read_pool
from bnfold.graph.view import ModelView
from bnfold.quantization.channels import Channels, gated_result


class Kind(Enum):
    LAYER = auto()  # a Conv, Gemm or MatMul
    FILTER = auto()  # a BatchNorm, an AveragePool or a lone Relu, which is written as a depthwise Conv
    ADD = auto()
    GATE = auto()  # a Mul by a Sigmoid or the like with one number for each channel, as in squeeze-and-excite
    SWISH = auto()  # x * gate(x): a HardSwish, or a SiLU
    MEAN = auto()  # over all positions
    MOVE = auto()  # it only selects or rearranges, so it works on the integers as they are


@dataclass(frozen=True, eq=False)
class Operation:
    """A node, with the bias and the Relu or Relu6 after it, which its int8 kernel takes in."""

    kind: Kind
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]  # a gate comes second
    layer: Linear | None = None
    ceiling: float | None = None  # that of the activation, if there is one; a Relu's is infinite

    @property
    def node(self) -> ir.Node:
        return self.nodes[0]

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return tuple(self.nodes[-1].outputs if op(self.node) == "Split" else self.nodes[-1].outputs[:1])

    @property
    def gives_floats(self) -> bool:
        """Whether its int8 kernel can give a float result, as Gemm's and MatMul's can. The others round to 8 bits."""
        return op(self.node) in ("Gemm", "MatMul") and self.ceiling is None

    @property
    def quantized(self) -> tuple[ir.Value, ...]:
        """The tensors that must be in 8 bits for it to run in int8."""
        return self.inputs if self.gives_floats else (*self.inputs, *self.outputs)


def find_operations(view: ModelView, graph: ir.Graph, channels: Channels) -> list[Operation]:
    operations: list[Operation] = []
    taken: set[ir.Node] = set()
    for node in graph:
        with suppress(Blocked):
            if node not in taken and view.is_editable(node) and (found := _read(view, node, channels)):
                for extend in (_with_bias, _with_activation):
                    longer = extend(view, found)
                    # A layer further on may read the result along another axis, whose steps this one cannot take in.
                    if channels.are_alike(found.outputs[0], longer.outputs[0]):
                        found = longer
                if all(value in channels for value in (*found.inputs, *found.outputs)):
                    operations.append(found)
                    taken.update(found.nodes)
    return operations


def _read(view: ModelView, node: ir.Node, channels: Channels) -> Operation | None:
    if not node.outputs or node.outputs[0] not in channels:
        return None
    if layer := channels.layers.get(node):
        return None if op(node) == "ConvTranspose" else Operation(Kind.LAYER, (node,), (required(node),), layer)
    inputs = tuple(value for value in node.inputs if value and value in channels)
    shape = view.analysis.shape(node.outputs[0]) or ()
    is_image = len(shape) > 2 and all(channels.axis(value) == 1 - len(shape) for value in (*inputs, node.outputs[0]))
    if is_image and op(node) == "AveragePool":
        return Operation(Kind.FILTER, (node,), inputs, read_pool(view.analysis, node))
    if is_image and (found := view.affine_of(node)) and (found.transform.sizes or op(node) == BATCHNORM):
        layer = identity(channels.count(node.outputs[0]), len(shape) - 2).after(found.transform)
        return Operation(Kind.FILTER, (node,), (required(node, found.operand),), layer)
    if is_image and op(node) == "Relu":
        # Left in float between int8 nodes it costs two conversions, and after a Concat it crashes OpenVINO 2026.
        layer = identity(channels.count(node.outputs[0]), len(shape) - 2)
        return Operation(Kind.FILTER, (node,), inputs, layer, ceiling=math.inf) if inputs else None
    if not (linked := tuple(link.source for link in channels.links.get(node, ()))):
        return None
    if result := gated_result(node):
        nodes = tuple(dict.fromkeys([node, result.producer() or node]))
        return Operation(Kind.SWISH, nodes, inputs) if is_image and view.is_editable(nodes[-1]) else None
    if op(node) == "Mul" and len(inputs) == 2:
        data, gate = inputs if inputs[0] in linked else inputs[::-1]
        is_private = sole_reader(gate) is node and has(gate.producer(), Tag.GATE) and op(gate.producer()) != "Clip"
        return Operation(Kind.GATE, (node,), (data, gate)) if is_private and channels.are_alike(data, gate) else None
    if op(node) == "Add":
        return Operation(Kind.ADD, (node,), inputs)
    if op(node) in ("GlobalAveragePool", "ReduceMean") and is_image and set(shape[2:]) == {1}:
        return Operation(Kind.MEAN, (node,), inputs)
    if has(node, Tag.KEEPS_GRID) and attribute(node, "mode", "nearest") == "nearest":
        return Operation(Kind.MOVE, (node,), inputs if op(node) == "Concat" else inputs[:1])
    return None


def _with_bias(view: ModelView, operation: Operation) -> Operation:
    """A MatMul together with the Add after it, which is its bias."""
    add = sole_reader(operation.outputs[0])
    if op(operation.node) != "MatMul" or add is None or op(add) != "Add" or not (found := view.affine_of(add)):
        return operation
    assert operation.layer
    if found.transform.sizes.keys() - {-1}:
        return operation
    return replace(operation, nodes=(*operation.nodes, add), layer=operation.layer.after(found.transform))


def _with_activation(view: ModelView, operation: Operation) -> Operation:
    """The operation together with its Relu or Clip from zero, whose work the 8-bit result's saturation does."""
    node = sole_reader(operation.outputs[0])
    if node is None or not view.is_editable(node) or not (operation.layer or operation.kind is Kind.ADD):
        return operation
    ceiling = math.inf if op(node) == "Relu" else 0.0
    if op(node) == "Clip":
        low, high = (view.analysis.constant(operand(node, index)) for index in (1, 2))
        ceiling = high.item() if low is not None and high is not None and low.item() == 0 else 0.0
    return replace(operation, nodes=(*operation.nodes, node), ceiling=ceiling) if ceiling > 0 else operation
