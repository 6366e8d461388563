"""The little that any graph must satisfy. Real files fail onnx's checker and still run, so that is no gate."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from bnfold import limits
from bnfold.graph.functions import count_expanded
from bnfold.graph.nodes import describe, roots, walk

Body = onnx.GraphProto | onnx.FunctionProto


def graphs_of(*roots: Body) -> Iterator[Body]:
    """The roots, and then every subgraph."""
    level = list(roots)
    for _ in range(limits.NESTING + 1):
        yield from level
        attributes = (attribute for graph in level for node in graph.node for attribute in node.attribute)
        level = [g for a in attributes for g in ([a.g] if a.HasField("g") else a.graphs)]
    if level:
        raise ValueError(f"its subgraphs are nested deeper than the limit of {limits.NESTING}")


def check_structure(model: ir.Model, sparse_names: set[str]) -> None:
    """Put the nodes in order. Raises ValueError on a cycle, an undefined tensor or functions without end."""
    for root in roots(model):
        seen: set[ir.Node] = set()
        in_order = True
        for node in walk(root):
            for value in filter(None, node.inputs):
                if (producer := value.producer()) is not None:
                    in_order = in_order and producer in seen
                elif not (value.is_initializer() or value.is_graph_input() or value.name in sparse_names):
                    raise ValueError(f"{describe(node)} reads '{value.name}', which nothing defines")
            seen.add(node)
        if not in_order:
            try:
                root.sort()
            except ValueError:
                raise ValueError("its graph has a cycle") from None
    for value in model.graph.initializers.values():
        if value.const_value is not None and not value.const_value.dtype:
            raise ValueError(f"its tensor '{value.name}' has no type")
    for value in model.graph.outputs:
        if not (value.producer() is not None or value.is_initializer() or value.is_graph_input()):
            raise ValueError(f"nothing defines its output '{value.name}'")
    if model.functions and count_expanded(model).total() > limits.EXPANDED_NODES:
        raise ValueError(f"its functions expand to more than the limit of {limits.EXPANDED_NODES:,} nodes")
