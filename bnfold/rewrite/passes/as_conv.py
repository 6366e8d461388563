"""Writes a BatchNorm that stays with operators that every accelerator has."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import along
from bnfold.algebra.combine import identity
from bnfold.graph.nodes import BATCHNORM, required
from bnfold.rewrite.edit import Edit, New, Pass


class AsConv(Pass):
    name = "converting"
    op_types = frozenset({BATCHNORM})
    action = "converted"

    def plan(self, node: ir.Node) -> Edit:
        norm, precision = self.model.norm(node), self.model.precision(node.outputs[0])
        source: ir.Value | New = required(node)
        step = norm.map
        if abs(step.shift).max() > precision.cancellation * norm.output_size:
            # The mean is too large to cancel against a bias, so it goes first, as in the BatchNorm itself.
            mean = along(norm.axis, shift=precision.rounded(norm.mean))
            source, step = New("Sub", [source, mean.shift]), mean.then(step)
        layer = identity(norm.mean.size, -1 - norm.axis).after(step)
        precision.check_layer(layer)
        if layer.window.axes and precision.dtype != np.float64:  # runtimes have no Conv in float64
            result = New("Conv", [source], parameters=layer, like=node)
        else:
            result = New("Add", [New("Mul", [source, step.scale]), step.shift])
        return Edit(replacements={node.outputs[0]: result})
