"""Where each node comes from, so that rewrites can be named, ordered and explained in the user's terms."""

import math
from itertools import count
from typing import NamedTuple

import onnx_ir as ir

from bnfold.graph.nodes import all_nodes, name_of


class Origin(NamedTuple):
    place: tuple[float, ...]  # sorts the nodes in graph order
    position: int  # in the original: the node's own, or that of the node that it stands in for
    name: str | None  # in the original, unless the node is new


class Origins(dict[ir.Node, Origin]):
    def __init__(self, model: ir.Model) -> None:
        super().__init__({node: Origin((i, math.inf), i, name_of(node)) for i, node in enumerate(all_nodes(model))})
        self.model, self._serial = model, count()

    def insert(self, node: ir.Node, before: ir.Node, like: ir.Node | None = None) -> None:
        """Note a new node, which may take over the identity of another."""
        place = (*self[before].place[:-1], next(self._serial), math.inf)
        self[node] = self[like]._replace(place=place) if like else Origin(place, self[before].position, None)

    def describe(self, node: ir.Node) -> str:
        return f"{node.op_type} '{self[node].name or name_of(node)}'"
