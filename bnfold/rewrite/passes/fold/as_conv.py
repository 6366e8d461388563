"""Writes a BatchNorm that stays with operators that every accelerator has."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import along
from bnfold.algebra.combine import identity
from bnfold.graph.nodes import BATCHNORM, required
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.base import Pass


class AsConv(Pass):
    name = "as-conv"
    op_types = frozenset({BATCHNORM})
    action = "converted"

    def plan(self, node: ir.Node) -> Edit:
        norm, precision = self.model.norm(node), self.model.precision(node.outputs[0])
        source: ir.Value | New = required(node)
        transform = norm.transform
        if abs(transform.shift).max() > precision.cancellation * norm.output_size:
            # The mean is too large to cancel against a bias, so it goes first, as in the BatchNorm itself.
            mean = along(norm.axis, shift=precision.rounded(norm.mean))
            source, transform = New("Sub", [source, mean.shift]), mean.then(transform)
        layer = identity(norm.mean.size, -1 - norm.axis).after(transform)
        precision.check_layer(layer)
        if layer.window.axes and precision.dtype != np.float64:  # runtimes have no Conv in float64
            result = New("Conv", [source], parameters=layer, like=node)
        else:
            result = New("Add", [New("Mul", [source, transform.scale]), transform.shift])
        return Edit(replacements={node.outputs[0]: result})
