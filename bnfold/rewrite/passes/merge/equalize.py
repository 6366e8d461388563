"""Merging piles branches up in a few large weights, which then set the step of a whole layer in int8.

A positive scale passes through a Relu, so each channel's range can be shared with the next layer, exactly.
"""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import along
from bnfold.algebra.int8 import equalizing_scale
from bnfold.graph.nodes import attribute, op, required, sole_reader
from bnfold.graph.ops.layers import LAYERS
from bnfold.rewrite.edit import Edit, Pass
from bnfold.rewrite.passes.merge import Merged


class EqualizeMerged(Pass):
    name = "equalizing around"
    op_types = frozenset({"Relu", "LeakyRelu"})

    def plan(self, node: ir.Node) -> Edit | None:
        source, result = required(node), node.outputs[0]
        early, late = source.producer(), sole_reader(result)
        if early is None or late is None or not {op(early), op(late)} <= LAYERS or sole_reader(source) is None:
            return None
        if not any(isinstance(getattr(self.model.exact.get(each), "weights", None), Merged) for each in (early, late)):
            return None
        first, second = self.model.layer(early), self.model.layer(late)
        is_plain = (first.axis, first.outputs) == (second.axis, second.inputs) and not attribute(late, "transA")
        is_done = second.in_scale.size > 1
        is_half = self.model.precision(source).dtype == np.float16  # it has little range to spare
        if not is_plain or is_done or is_half or any(map(self.model.would_grow, (early, late))):
            return None
        if not (step := along(first.axis, equalizing_scale(first, second))).sizes:
            return None
        edit = Edit({early: first.after(step), late: second.before(along(first.axis, 1 / step.scale))})
        for layer, parameters in edit.parameters.items():
            self.model.check_parameters(layer, parameters)
        edit.changed = dict.fromkeys((source, result))
        return edit
