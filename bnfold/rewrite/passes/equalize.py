"""Cross-layer equalization: a positive scale passes a Relu, so two layers can share each channel's range, exactly.

Conv ─> Relu ─> Conv        becomes        Conv * s ─> Relu ─> Conv / s
"""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import along
from bnfold.algebra.int8 import equalizing_scale
from bnfold.graph.nodes import attribute, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.base import Pass
from bnfold.rewrite.policy.file_size import would_grow
from bnfold.rewrite.propagate import rescale


class Equalize(Pass):
    name = "equalize"
    op_types = frozenset({"Relu", "LeakyRelu"})

    def plan(self, node: ir.Node) -> Edit | None:
        source = required(node)
        early, late = source.producer(), sole_reader(node.outputs[0])
        if (
            early is None
            or late is None
            or not (has(early, Tag.LAYER) and has(late, Tag.LAYER) and sole_reader(source))
        ):
            return None
        if not any(map(self.context.int8.is_merged, (early, late))):
            return None
        first, second = self.model.layer(early), self.model.layer(late)
        is_plain = (first.axis, first.outputs) == (second.axis, second.inputs) and not attribute(late, "transA")
        is_done = second.in_scale.size > 1
        is_half = self.model.precision(source).dtype == np.float16  # it has little range to spare
        if not is_plain or is_done or is_half or would_grow(self.analysis, early) or would_grow(self.analysis, late):
            return None
        scale = along(first.axis, equalizing_scale(first, second))
        return rescale(self.model, source, scale) if scale.sizes else None
