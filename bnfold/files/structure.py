"""Basic checks of a graph's structure. onnx's checker is too strict: many real files fail it and still run."""

import math
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from bnfold import limits
from bnfold.graph.nodes import describe, roots, walk
from bnfold.graph.preparing.functions import count_expanded

Body = onnx.GraphProto | onnx.FunctionProto

_MOST_VALUES_PER_BYTE = 4


class Malformed(Exception):
    """What is wrong with a file, in words that follow its name."""


def graphs_of(*roots: Body) -> Iterator[Body]:
    """The roots, and then every subgraph."""
    level = list(roots)
    for _ in range(limits.NESTING + 1):
        yield from level
        attributes = (attribute for graph in level for node in graph.node for attribute in node.attribute)
        level = [g for a in attributes for g in ([a.g] if a.HasField("g") else a.graphs)]
    if level:
        raise Malformed(f"its subgraphs are nested deeper than the limit of {limits.NESTING}")


def check_tensors(graph: onnx.GraphProto, file_bytes: int) -> None:
    """Check types and shapes only. Checking the length of the data would copy it, so that is done on first use."""
    for tensor in graph.initializer:
        if not tensor.data_type:
            raise Malformed(f"its tensor '{tensor.name}' has no type")
        if min(dims := tensor.dims[:], default=0) < 0 or math.prod(dims) > file_bytes * _MOST_VALUES_PER_BYTE:
            raise Malformed(f"the data of tensor '{tensor.name}' does not match its type and shape")


def check_structure(model: ir.Model, sparse_names: set[str]) -> None:
    """Put the nodes in order. Raises Malformed on a cycle, an undefined tensor, or endless functions."""
    for root in roots(model):
        _put_in_order(root, sparse_names)
    for value in model.graph.outputs:
        if not (value.producer() is not None or value.is_initializer() or value.is_graph_input()):
            raise Malformed(f"nothing defines its output '{value.name}'")
    try:
        expanded = count_expanded(model).total() if model.functions else 0
    except ValueError as error:
        raise Malformed(error) from None
    if expanded > limits.EXPANDED_NODES:
        raise Malformed(f"its functions expand to more than the limit of {limits.EXPANDED_NODES:,} nodes")


def _put_in_order(root: ir.Graph, sparse_names: set[str]) -> None:
    seen: set[ir.Node] = set()
    in_order = True
    for node in walk(root):
        for value in filter(None, node.inputs):
            if (producer := value.producer()) is not None:
                in_order = in_order and producer in seen
            elif not (value.is_initializer() or value.is_graph_input() or value.name in sparse_names):
                raise Malformed(f"{describe(node)} reads '{value.name}', which nothing defines")
        if not (node.outputs or node.domain):
            raise Malformed(f"a {node.op_type} node has no output")
        seen.add(node)
    if not in_order:
        try:
            root.sort()
        except ValueError:
            raise Malformed("its graph has a cycle") from None
