"""A Slice that takes everything, which still costs a copy and a change of layout."""

import numpy as np
import onnx_ir as ir

from bnfold.graph.nodes import operand, required
from bnfold.rewrite.edit import Edit, Pass


class DropIdleSlices(Pass):
    name = "removing"
    op_types = frozenset({"Slice"})

    def plan(self, node: ir.Node) -> Edit | None:
        source, result, steps = required(node), node.outputs[0], operand(node, 4)
        shape, is_forward = self.analysis.shape(source), steps is None or np.all(self.analysis.constant(steps) == 1)
        if result.is_graph_output() or shape is None or shape != self.analysis.shape(result) or not is_forward:
            return None
        return Edit(replacements={result: source}, counts={"nodes_tidied": 1})
