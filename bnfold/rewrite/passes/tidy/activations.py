"""Activation functions that have an operator of their own, which runtimes fuse with the layer before it."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Affine
from bnfold.graph.nodes import attribute, op, operand, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.affine import AffineNode
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.base import Tidying

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)  # those that runtimes have these operators for
_HARDSWISH_OPSET = 14
_ADVICE = f"--opset {_HARDSWISH_OPSET} would write each spelled-out HardSwish as one operator, which runs faster"


class Gate(NamedTuple):
    """`height * clip(slope(x), 0, 1)`, which is the tensor `result`."""

    x: ir.Value
    slope: Affine
    height: float
    result: ir.Value


class FuseHardGates(Tidying):
    """`x * Clip(x + 3, 0, 6) / 6` becomes HardSwish and its gate alone HardSigmoid, however the constants stand."""

    name = "hardswish"
    op_types = frozenset({"Clip", "HardSigmoid", "Min"})

    def plan(self, node: ir.Node) -> Edit | None:
        if self.analysis.info(node.outputs[0]).dtype not in _TYPES or not (gate := self._read(node)):
            return None
        gate = self._with_next_factor(gate)
        while not (swish := self._swish(gate)) and (wider := self._with_previous_node(gate)):
            gate = wider
        if swish and self.analysis.opset >= _HARDSWISH_OPSET:
            new, height = New("HardSwish", [swish.x]), self.model.precision(gate.result).rounded(np.array(swish.height))
            scaled = new if self._is(swish.height, 1, gate) else New("Mul", [new, ir.Tensor(np.asarray(height))])
            return Edit(replacements={swish.result: scaled})
        if swish:  # x * HardSigmoid(x) would do for onnxruntime, but OpenVINO then no longer sees a HardSwish
            self.notes.add(_ADVICE)
        elif op(node) != "HardSigmoid" and gate.slope.shifts and self._is(gate.height, 1, gate):
            settings = {"alpha": float(gate.slope.scale), "beta": float(gate.slope.shift)}
            return Edit(replacements={gate.result: New("HardSigmoid", [gate.x], settings)})
        return None

    def _read(self, node: ir.Node) -> Gate | None:
        x, result = required(node), node.outputs[0]
        if op(node) == "HardSigmoid":
            return Gate(x, Affine(attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)), 1.0, result)
        if op(node) == "Clip":
            low, high = attribute(node, "min", self._number(node, 1)), attribute(node, "max", self._number(node, 2))
        elif len(node.inputs) == 2 and (floor := self.earlier(x, "Relu", "Max")) and len(floor.inputs) <= 2:
            x, low, high = required(floor), self._number(floor, 1) if op(floor) == "Max" else 0, self._number(node, 1)
        else:
            return None
        return Gate(x, Affine(1 / high), high, result) if low == 0 and high and 0 < high < 2**16 else None

    def _number(self, node: ir.Node, index: int) -> float | None:
        """An input that is one constant number, and adds no axes."""
        if not (value := operand(node, index)) or not self.analysis.is_constant(value):
            return None
        shape, rank = self.analysis.shape(value) or (), len(self.analysis.shape(required(node)) or ())
        return float(self.analysis.recipe(value)().item()) if set(shape) <= {1} and len(shape) <= rank else None

    def _uniform(self, node: ir.Node | None) -> AffineNode | None:
        """The transform of arithmetic with one number."""
        found = self.model.affine_of(node) if node is not None and has(node, Tag.ARITHMETIC) else None
        return found if found and not found.transform.sizes else None

    def _with_previous_node(self, gate: Gate) -> Gate | None:
        """The gate, extended by the scalar arithmetic before it."""
        if not sole_reader(gate.x) or (node := gate.x.producer()) is None or not (found := self._uniform(node)):
            return None
        return gate._replace(x=required(node, found.operand), slope=found.transform.then(gate.slope))

    def _with_next_factor(self, gate: Gate) -> Gate:
        """The gate, extended by the scalar factor after it, unless its height is 1 already."""
        found = None if self._is(gate.height, 1, gate) else self._uniform(node := sole_reader(gate.result))
        if not found or node is None or found.transform.shifts:
            return gate
        return gate._replace(height=gate.height * float(found.transform.scale), result=node.outputs[0])

    def _swish(self, gate: Gate) -> Gate | None:
        """If the gate is HardSwish's and multiplies its own input, the same with that product as its result."""
        product = sole_reader(gate.result)
        is_standard = self._is(float(gate.slope.scale), 1 / 6, gate) and self._is(float(gate.slope.shift), 1 / 2, gate)
        if not is_standard or product is None or op(product) != "Mul" or not self.model.is_editable(product):
            return None
        other, height = required(product, int(product.inputs[0] is gate.result)), gate.height
        if (
            other is not gate.x
            and (found := self._uniform(node := other.producer()))
            and node
            and not found.transform.shifts
        ):
            other, height = required(node, found.operand), height * float(found.transform.scale)
        return (
            self._with_next_factor(gate._replace(height=height, result=product.outputs[0])) if other is gate.x else None
        )

    def _is(self, number: float, wanted: float, gate: Gate) -> bool:
        """Whether two numbers are equal to within twice the machine epsilon of the tensor's type."""
        return math.isclose(number, wanted, rel_tol=2 * np.finfo(self.model.precision(gate.result).dtype).eps.item())


class LeakUniformly(Tidying):
    """A PRelu with one slope for all is a LeakyRelu."""

    name = "leaky-relu"
    op_types = frozenset({"PRelu"})

    def plan(self, node: ir.Node) -> Edit | None:
        slopes = self.analysis.constant(node.inputs[1])
        if slopes is None or self.analysis.info(node.outputs[0]).dtype not in _TYPES:
            return None
        if not slopes.size or slopes.min() != slopes.max():
            return None
        shape = self.analysis.shape(required(node))
        if slopes.ndim and (shape is None or shape != self.analysis.shape(node.outputs[0])):
            return None  # the slopes may enlarge the input
        leaky = New("LeakyRelu", [required(node)], {"alpha": float(slopes.flat[0])}, like=node)
        return Edit(replacements={node.outputs[0]: leaky})
