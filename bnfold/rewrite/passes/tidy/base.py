"""What the passes that tidy have in common."""

import onnx_ir as ir

from bnfold.graph.nodes import op, subgraphs, walk
from bnfold.rewrite.edit import Edit, Pass


class AnyType:
    def __contains__(self, op_type: object) -> bool:
        return op_type != "Constant"


class Tidying(Pass):
    counter = "nodes_tidied"

    def earlier(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The node that gives a tensor, if it is of one of these types and may be edited."""
        node = value.producer() if value else None
        return node if node is not None and op(node) in op_types and self.model.is_editable(node) else None

    def holds_kept(self, node: ir.Node) -> bool:
        """Whether --keep spares something in a node's subgraphs."""
        inner = (each for body in subgraphs(node) for each in walk(body))
        return any(self.model.origins[each].position in self.model.spared for each in inner)

    def must_stay_computed(self, value: ir.Value) -> bool:
        """Whether a reader breaks a rule of ONNX that runtimes check only on stored tensors, as they load a model."""
        return any(reader in self.analysis.invalid for reader in value.consumers())

    def bypass(self, node: ir.Node, source: ir.Value) -> Edit | None:
        """Use a tensor in place of a node's result. An output that cannot give it its name keeps an Identity."""
        result = node.outputs[0]
        if self.analysis.is_constant(source) and self.must_stay_computed(result):
            return None
        if op(node) == "Identity" and result.is_graph_output():
            is_free = source.producer() is not None and source.graph is result.graph and not source.is_graph_output()
            if not is_free or self.model.origins[node].name is None:
                return None
        return Edit(replacements={result: source})
