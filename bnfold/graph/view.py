"""A model as the rewrites see it: they ask questions here, and change nothing."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import cast

import onnx
import onnx_ir as ir

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import PRECISIONS, Precision
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.origins import Origins
from bnfold.graph.nodes import BATCHNORM, op, required
from bnfold.graph.ops.layers import LAYERS, read_layer
from bnfold.graph.ops.layouts import output_axis
from bnfold.graph.ops.maps import MapNode, read_arithmetic, read_norm, read_sign
from bnfold.graph.ops.projections import data_index, is_projection, read_projection, weights_of
from bnfold.graph.ops.quantized import Narrow, quantizer_of
from bnfold.graph.refusal import Refusal
from bnfold.graph.storage import is_narrow, would_grow

Parameters = Linear | Norm
ABSORBERS = LAYERS | {BATCHNORM}  # the operators that have Parameters, and so can take in a map

PRECISION_OF = {ir.DataType.from_numpy(dtype): precision for dtype, precision in PRECISIONS.items()}
OLDEST_OPSET = 7  # before it, broadcasting worked differently
NEWEST_OPSET = 28  # the rules were written for the operators as they are defined up to here


@dataclass
class ModelView:
    analysis: Analysis
    origins: Origins
    spared: set[int] = field(default_factory=set)  # the positions of the nodes that --keep names
    # What each node held before its weights were rounded. Edits start from here, so that they are rounded once.
    exact: dict[ir.Node, Parameters] = field(default_factory=dict)
    gains: dict[ir.Value, Array] = field(default_factory=dict)  # how many times as large tensors have become
    noise: float = 0  # what the folds so far are estimated to add in int8, in multiples of one layer's own
    refusals: dict[ir.Node, Refusal] = field(default_factory=dict)  # of the maps that stay
    undecided: set[ir.Node] = field(default_factory=set)  # Ifs whose branches were tried, with no single one working
    rewired: set[ir.Node] = field(default_factory=set)  # nodes that an edit has given another input

    def check_editable(self, node: ir.Node) -> None:
        if obstacle := self._obstacle(node):
            raise obstacle

    def is_editable(self, node: ir.Node) -> bool:
        return not self._obstacle(node)

    def _obstacle(self, node: ir.Node) -> Blocked | None:
        if (opset := self.analysis.opset) < OLDEST_OPSET:
            return Blocked(f"is of opset {opset}; pass --opset {OLDEST_OPSET} or later", Cause.UNKNOWN)
        if opset > NEWEST_OPSET and op(node) and not _is_unchanged(node.op_type, opset):
            return Blocked(f"may work otherwise in opset {opset} than in {NEWEST_OPSET}", Cause.UNKNOWN)
        if self.spared and self.origins[node].position in self.spared:
            return Blocked("is spared by --keep", Cause.OPTION)
        return Blocked(self.analysis.invalid[node], Cause.UNKNOWN) if node in self.analysis.invalid else None

    def precision(self, value: ir.Value) -> Precision:
        if (dtype := self.analysis.info(value).dtype) not in PRECISION_OF:
            kind = dtype.name.lower() if dtype else "an unknown type"
            raise Blocked(f"works on {kind}, not on float16, 32 or 64", Cause.UNKNOWN)
        return PRECISION_OF[dtype]

    def parameters(self, node: ir.Node) -> Parameters:
        self.check_editable(node)
        # Narrow weights are read anew, as it is the graph that holds their exact scales.
        if (known := self.exact.get(node)) is None or (isinstance(known, Linear) and isinstance(known.weights, Narrow)):
            self.exact[node] = read_norm(self.analysis, node) if node.op_type == BATCHNORM else self._read_layer(node)
        return self.exact[node]

    def _read_layer(self, node: ir.Node) -> Linear:
        layer = (read_projection if is_projection(self.analysis, node) else read_layer)(self.analysis, node)
        if quantizer_of(node) or is_narrow(self.analysis, weights_of(self.analysis, node)):
            return replace(layer, weights=Narrow(layer.weights.read, layer.weights.shape, output_axis(node)))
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

    def map_of(self, node: ir.Node) -> MapNode | None:
        """The map that a node applies, if that is all it does."""
        if op(node) == BATCHNORM:
            return MapNode(self.norm(node).map, 0)
        if not self.is_editable(node):
            return None
        return read_arithmetic(self.analysis, node) or read_sign(self.analysis, node)

    def gain(self, value: ir.Value) -> Array:
        known = Affine(self.gains.get(value, 1.0))
        return known.scale if known.fits(self.analysis.shape(value)) else known.scale.max()  # it has lost channels

    def would_grow(self, layer: ir.Node) -> bool:
        """Whether new weights would enlarge the file, as the layer's own are shared, or stored in a narrow type."""
        return would_grow(self.analysis, required(layer, 1))

    def held(self, layer: Linear) -> Linear:
        """A layer whose weights are computed once. Those that stay on disk are computed anew, so as not to pile up."""
        return layer if self.analysis.has_external_data else replace(layer, weights=Weights.of(layer.weights.read()))

    def check_parameters(self, node: ir.Node, parameters: Parameters) -> None:
        """Make sure that a node could hold these."""
        precision = self.precision(node.outputs[0])
        if isinstance(parameters, Norm):
            gamma, *others = parameters.arrays(precision.dtype)
            precision.check_array(gamma)
            precision.check_array(max(others, key=lambda values: abs(values).max()))
            return
        precision.check_layer(parameters)
        if isinstance(parameters.weights, Narrow):
            parameters.weights.check(self.analysis, node, parameters, precision)


@cache
def _is_unchanged(op_type: str, opset: int) -> bool:
    is_known = opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, opset)
    return is_known and onnx.defs.get_schema(op_type, opset).since_version <= NEWEST_OPSET
