"""The little that any graph must satisfy. Real files fail onnx's checker and still run, so that is no gate."""

from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

import onnx
import onnx_ir as ir

from bnfold import limits
from bnfold.graph.nodes import describe, walk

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


def roots(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for root in roots(model):
        yield from walk(root)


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


def count_expanded(model: ir.Model) -> Counter[str]:
    """How many nodes of each type the model would have with every function inlined."""
    bodies = {key: list(walk(function.graph)) for key, function in model.functions.items()}
    callees = {key: {node.op_identifier() for node in body} & bodies.keys() for key, body in bodies.items()}
    counts: dict[ir.OperatorIdentifier, Counter[str]] = {}
    depths: dict[ir.OperatorIdentifier, int] = {}

    def count(nodes: list[ir.Node]) -> Counter[str]:
        total: Counter[str] = Counter()
        for node in nodes:
            total.update(counts.get(node.op_identifier(), [node.op_type]))
        return total

    try:
        for key in TopologicalSorter(callees).static_order():
            counts[key] = count(bodies[key])
            depths[key] = 1 + max((depths[callee] for callee in callees[key]), default=0)
    except CycleError:
        raise ValueError("its functions call each other in a cycle") from None
    if max(depths.values(), default=0) > limits.NESTING:
        raise ValueError(f"its functions are nested deeper than the limit of {limits.NESTING}")
    return count(list(walk(model.graph)))
