"""A model as the passes see it: its nodes as layers and transforms. They change nothing through it."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import cast

import onnx
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import PRECISIONS, Precision
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.history import Origins
from bnfold.graph.inference.evaluator import OLDEST_OPSET
from bnfold.graph.inference.shapes import output_axis
from bnfold.graph.nodes import BATCHNORM, op
from bnfold.graph.ops.affine import AffineNode, read_arithmetic, read_sign
from bnfold.graph.ops.batchnorm import read_norm
from bnfold.graph.ops.layers import data_index, is_projection, read_layer, read_projection, weights_of
from bnfold.graph.ops.low_precision import LowPrecision, is_low_precision, quantizer_of

Parameters = Linear | Norm
PRECISION_OF = {ir.DataType.from_numpy(precision.dtype): precision for precision in PRECISIONS}
NEWEST_OPSET = 28  # the rules were written for the operators as they are defined up to here


@dataclass
class ModelView:
    analysis: Analysis
    origins: Origins
    spared: set[int] = field(default_factory=set)  # the positions of the nodes that --keep names
    # What each node held before its weights were rounded. Edits start from here, so that they are rounded once.
    exact: dict[ir.Node, Parameters] = field(default_factory=dict)

    def check_editable(self, node: ir.Node) -> None:
        if obstacle := self._obstacle(node):
            raise obstacle

    def is_spared(self, node: ir.Node) -> bool:
        """Whether --keep names it."""
        return bool(self.spared) and self.origins[node].position in self.spared

    def is_editable(self, node: ir.Node) -> bool:
        return not self._obstacle(node)

    def _obstacle(self, node: ir.Node) -> Blocked | None:
        if (opset := self.analysis.opset) < OLDEST_OPSET:
            return Blocked(f"is of opset {opset}; pass --opset {OLDEST_OPSET} or later", Cause.UNKNOWN)
        if opset > NEWEST_OPSET and op(node) and not _is_unchanged(node.op_type, opset):
            return Blocked(f"may work otherwise in opset {opset} than in {NEWEST_OPSET}", Cause.UNKNOWN)
        if self.is_spared(node):
            return Blocked("is spared by --keep", Cause.OPTION)
        return Blocked(self.analysis.invalid[node], Cause.UNKNOWN) if node in self.analysis.invalid else None

    def precision(self, value: ir.Value) -> Precision:
        if (dtype := self.analysis.info(value).dtype) not in PRECISION_OF:
            kind = dtype.name.lower() if dtype else "an unknown type"
            raise Blocked(f"works on {kind}, not on float16, 32 or 64", Cause.UNKNOWN)
        return PRECISION_OF[dtype]

    def parameters(self, node: ir.Node) -> Parameters:
        self.check_editable(node)
        # Low-precision weights are read anew each time, as their exact scales are in the graph.
        if (known := self.exact.get(node)) is None or (
            isinstance(known, Linear) and isinstance(known.weights, LowPrecision)
        ):
            self.exact[node] = read_norm(self.analysis, node) if node.op_type == BATCHNORM else self._read_layer(node)
        return self.exact[node]

    def _read_layer(self, node: ir.Node) -> Linear:
        layer = (read_projection if is_projection(self.analysis, node) else read_layer)(self.analysis, node)
        if quantizer_of(node) or is_low_precision(self.analysis, weights_of(self.analysis, node)):
            return replace(layer, weights=LowPrecision(layer.weights.read, layer.weights.shape, output_axis(node)))
        return layer

    def norm(self, node: ir.Node) -> Norm:
        return cast(Norm, self.parameters(node))

    def layer(self, node: ir.Node) -> Linear:
        """An ordinary layer, whose first input is its data."""
        if data_index(self.analysis, node):
            raise Blocked("has its weights on the left")
        return self.linear(node)

    def linear(self, node: ir.Node) -> Linear:
        return cast(Linear, self.parameters(node))

    def affine_of(self, node: ir.Node) -> AffineNode | None:
        """The transform that a node applies, if that is all it does."""
        if op(node) == BATCHNORM:
            return AffineNode(self.norm(node).transform, 0)
        if not self.is_editable(node):
            return None
        return read_arithmetic(self.analysis, node) or read_sign(self.analysis, node)

    def held(self, layer: Linear) -> Linear:
        """The layer with its weights computed now, unless the model has external data and may not fit in memory."""
        return layer if self.analysis.has_external_data else replace(layer, weights=Weights.of(layer.weights.read()))

    def check_parameters(self, node: ir.Node, parameters: Parameters) -> None:
        """Raises Blocked if these would overflow or underflow the node's type."""
        precision = self.precision(node.outputs[0])
        if isinstance(parameters, Norm):
            gamma, *others = parameters.arrays(precision.dtype)
            precision.check_array(gamma)
            precision.check_array(max(others, key=lambda values: abs(values).max()))
            return
        precision.check_layer(parameters)
        if isinstance(parameters.weights, LowPrecision):
            parameters.weights.check(self.analysis, node, parameters, precision)


@cache
def _is_unchanged(op_type: str, opset: int) -> bool:
    is_known = opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, opset)
    return is_known and onnx.defs.get_schema(op_type, opset).since_version <= NEWEST_OPSET
