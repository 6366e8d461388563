"""Two layers with only maps between them become one, where that one has no more weights."""

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.nodes import attribute, op, required
from bnfold.graph.ops.layers import LAYERS
from bnfold.rewrite.edit import Edit, New, Pass
from bnfold.rewrite.passes.merge.branches import Branch, as_layer, follow


class JoinLayers(Pass):
    name = "joining layers at"
    op_types = LAYERS
    action = "merged"

    def plan(self, node: ir.Node) -> Edit | None:
        before = follow(self.model, Branch(1, required(node), required(node)), most_layers=1)
        if not (firsts := [each for each in before.nodes if op(each) in LAYERS]) or attribute(node, "transA"):
            return None
        (first,), start = firsts, before.nodes.index(firsts[0])
        parts = self.model.layer(first), self.model.layer(node)
        chain = Branch(1, node.outputs[0], required(first), steps=[*before.steps[start:], parts[1]])
        layer = as_layer(chain, parts[0].inputs, parts[0].axis)
        share = 1.0  # of the result's positions, at which the first layer ran: padding may add some
        if parts[1].window.is_padded:
            share = min(self.positions(required(node), layer.axis) / max(self.positions(chain.end, layer.axis), 1), 1)
        if layer.cost > share * parts[0].cost + parts[1].cost or any(map(self.model.would_grow, (first, node))):
            raise Blocked("would be larger when joined with the layer before it", Cause.NO_GAIN)
        host = node if parts[0].window.is_explicit else first  # its attributes say what the taps cannot
        self.model.check_parameters(host, layer := self.model.held(layer))
        joined = New.copy(host, chain.source, layer)
        return Edit(replacements={chain.end: joined}, counts={"layers_joined": 1}, destinations=[host])
