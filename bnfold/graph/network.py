"""A model under rewrite, with its layers and BatchNorms held as exact algebra until the end."""

from dataclasses import dataclass, field
from typing import cast

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import PRECISIONS, Precision
from bnfold.graph.analysis import Analysis
from bnfold.graph.editor import Editor
from bnfold.graph.nodes import BATCHNORM, op
from bnfold.graph.ops import quantised
from bnfold.graph.ops.layers import LAYERS, output_axis, read_layer, write_layer
from bnfold.graph.ops.maps import Step, read_arithmetic, read_norm, write_norm

Unit = Linear | Norm
UNITS = LAYERS | {BATCHNORM}  # the operators that absorb a map

PRECISION_OF = {ir.DataType.from_numpy(dtype): precision for dtype, precision in PRECISIONS.items()}
_OLDEST_OPSET = 7  # before it, broadcasting worked differently


@dataclass
class Network:
    analysis: Analysis
    editor: Editor
    spared: dict[ir.Node, str] = field(default_factory=dict)  # nodes to leave alone, and why
    _stored: dict[ir.Node, Unit] = field(default_factory=dict)
    _edited: dict[ir.Node, Unit] = field(default_factory=dict)

    def check_editable(self, node: ir.Node) -> None:
        if reason := self._obstacle(node):
            raise Blocked(reason)

    def is_editable(self, node: ir.Node) -> bool:
        return not self._obstacle(node)

    def _obstacle(self, node: ir.Node) -> str | None:
        if self.analysis.opset < _OLDEST_OPSET:
            return f"is of opset {self.analysis.opset}; convert the model to {_OLDEST_OPSET} or later"
        return self.spared.get(node) or self.analysis.invalid.get(node)

    def precision(self, value: ir.Value) -> Precision:
        dtype = self.analysis.info(value).dtype
        if dtype not in PRECISION_OF:
            raise Blocked(f"works on {dtype.name.lower() if dtype else 'an unknown type'}, not on float16, 32 or 64")
        return PRECISION_OF[dtype]

    def unit(self, node: ir.Node) -> Unit:
        """A BatchNorm or layer as it stands now."""
        self.check_editable(node)
        if node not in self._stored and node not in self._edited:
            self._stored[node] = (read_norm if node.op_type == BATCHNORM else read_layer)(self.analysis, node)
        return self._edited.get(node) or self._stored[node]

    def norm(self, node: ir.Node) -> Norm:
        return cast(Norm, self.unit(node))

    def layer(self, node: ir.Node) -> Linear:
        return cast(Linear, self.unit(node))

    def step(self, node: ir.Node) -> Step | None:
        """The map that a node applies, if that is all it does."""
        if op(node) == BATCHNORM:
            return Step(self.norm(node).map, 0)
        return read_arithmetic(self.analysis, node) if self.is_editable(node) else None

    def check_unit(self, node: ir.Node, unit: Unit) -> None:
        """Make sure that a node could hold this unit."""
        precision = self.precision(node.outputs[0])
        if isinstance(unit, Norm):
            gamma, *others = unit.parameters(precision.dtype)
            precision.check_array(gamma)
            precision.check_array(max(others, key=lambda values: abs(values).max()))
            return
        precision.check_layer(unit)
        if quantiser := quantised.quantiser_of(node):
            quantised.check(self.analysis, quantiser, unit, output_axis(node), precision)

    def set_unit(self, node: ir.Node, unit: Unit) -> None:
        self._edited[node] = unit

    def write_units(self) -> None:
        for node, unit in self._edited.items():
            if node.graph is None:
                continue
            old, precision = self._stored.get(node), self.precision(node.outputs[0])
            if isinstance(unit, Norm):
                write_norm(self.editor, node, unit, precision)
            else:
                write_layer(self.editor, node, old if isinstance(old, Linear) else None, unit, precision)
