"""A layer whose constant channels must stay, as in a residual sum, computes the others and a 1x1 layer spreads them."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.channels import has_faint_channels, narrowed, output_range, spreading
from bnfold.algebra.widths import Width, rounded_up
from bnfold.graph.nodes import required
from bnfold.rewrite.edit import Edit, New, Pass

_MOST_LEFT = 0.8  # of the cost
_STORING = 16  # what a number between the two layers costs, in multiplications
_LEAST_SAVING = 2**21  # multiplications, below which starting a node costs about as much


class SkipConstantFilters(Pass):
    name = "skipping the constant filters of"
    op_types = frozenset({"Conv"})

    def plan(self, node: ir.Node) -> Edit | None:
        layer, result = self.model.layer(node), node.outputs[0]
        if layer.groups > 1 or not has_faint_channels(layer) or self.model.would_grow(node):
            return None
        precision = self.model.precision(result)
        varying = ~output_range(layer, precision).is_constant(precision)
        outputs = rounded_up(varying, [Width(np.arange(layer.outputs))], np.zeros(layer.outputs))
        cost = int(outputs.sum()) * (layer.cost // layer.outputs + layer.outputs + _STORING)
        if cost > _MOST_LEFT * layer.cost or (layer.cost - cost) * self.positions(result, layer.axis) < _LEAST_SAVING:
            return None
        first = New.copy(node, required(node), narrowed(layer, outputs, np.ones(layer.inputs, bool)))
        second = New("Conv", [first], parameters=spreading(layer, outputs))
        return Edit(replacements={result: second}, counts={"channels_removed": int((~outputs).sum())})
