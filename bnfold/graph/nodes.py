"""Small questions about one node or value."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from bnfold.graph.operators import Tag, tagged

BATCHNORM = "BatchNormalization"
_SHAPE_READS = frozenset({("Shape", 0), ("Size", 0), ("CastLike", 1)})
_WITHOUT_SUBGRAPHS = tagged(Tag.LAYER, Tag.POOL, Tag.ELEMENTWISE, Tag.COPIES) | {BATCHNORM, "Concat", "Constant"}
_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def op(node: ir.Node | None) -> str:
    """The type of a standard operator, and "" for anything else."""
    return node.op_type if node is not None and not node.domain else ""


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator's schema guarantees."""
    value = node.inputs[index]
    assert value is not None
    return value


def results(node: ir.Node) -> list[ir.Value]:
    """The outputs that are not left out."""
    return [value for value in node.outputs if value.name]


def name_of(node: ir.Node) -> str:
    """Many exporters name no nodes, and then the first output stands in."""
    return str(node.name or (node.outputs[0].name if node.outputs else ""))


def describe(node: ir.Node) -> str:
    return f"{node.op_type} '{name_of(node)}'"


def reads_only_shape(node: ir.Node, index: int) -> bool:
    """Whether a node looks only at the shape or type of an input."""
    return (op(node), index) in _SHAPE_READS


def reads(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """The uses of a tensor that depend on its numbers."""
    return [use for use in value.uses() if not reads_only_shape(*use)]


def readers(value: ir.Value) -> list[ir.Node]:
    return [node for node, _ in reads(value)]


def is_needed(value: ir.Value) -> bool:
    return value.is_graph_output() or value.is_graph_input() or bool(value.uses())


def has_other_results(node: ir.Node) -> bool:
    """Whether anything needs an output after the first."""
    return any(map(is_needed, node.outputs[1:]))


def sole_reader(value: ir.Value) -> ir.Node | None:
    """A tensor's only consumer, if it is used once, in its own graph, and is not a graph output."""
    nodes = [use.node for use in value.uses()]
    is_private = len(nodes) == 1 and not value.is_graph_output() and nodes[0].graph is value.graph
    return nodes[0] if is_private else None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    if node.op_type in _WITHOUT_SUBGRAPHS and not node.domain:  # every walk asks, and attributes are slow to read
        return found
    for attr in node.attributes.data.values():
        if attr.type in (_GRAPH, _GRAPHS) and attr.value is not None:
            found += [attr.value] if attr.type == _GRAPH else attr.value
    return found


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Each node, after the nodes of its subgraphs, since its outputs depend on them."""
    for node in graph:
        for inner in subgraphs(node):
            yield from walk(inner)
        yield node


def roots(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for root in roots(model):
        yield from walk(root)


def count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in all_nodes(model))
