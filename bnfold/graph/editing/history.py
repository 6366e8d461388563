"""Where each node comes from and what was done to it, so that rewrites can be named, checked and explained."""

import math
from collections.abc import Container
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import onnx_ir as ir

from bnfold.graph.nodes import all_nodes, name_of


class RewriteId(NamedTuple):
    """A rewrite's id, stable across attempts. A position is a node's index in `all_nodes` of the original."""

    pass_name: str
    position: int


@dataclass(frozen=True)
class Rewrite:
    """One step that can be checked and left out by itself."""

    id: RewriteId
    description: str
    touched: tuple[int, ...]  # the positions of the nodes that it changed or removed
    rescaled: tuple[ir.Value, ...] = ()  # tensors that now hold larger or smaller numbers


class Origin(NamedTuple):
    place: tuple[float, ...]  # sorts the nodes in graph order
    position: int  # in the original: the node's own, or that of the node that it stands in for
    name: str | None  # in the original, unless the node is new


class Origins(dict[ir.Node, Origin]):
    def __init__(self, model: ir.Model) -> None:
        super().__init__({node: Origin((i, math.inf), i, name_of(node)) for i, node in enumerate(all_nodes(model))})
        self.model, self._serial = model, count()
        self.rewired: set[ir.Node] = set()  # the nodes that an edit has given another input
        self._present: list[tuple[str, ir.Node]] | None = None

    def present(self, op_types: Container[str]) -> list[ir.Node]:
        """The standard operators of these types that the model holds now, in order."""
        if self._present is None:
            nodes = (node for node in self if node.graph is not None and not node.domain)
            self._present = [(node.op_type, node) for node in sorted(nodes, key=self.__getitem__)]
        return [node for op_type, node in self._present if op_type in op_types]

    def note_edit(self) -> None:
        self._present = None

    def insert(self, node: ir.Node, before: ir.Node, like: ir.Node | None = None) -> None:
        """Record a new node, which may take over the identity of another."""
        place = (*self[before].place[:-1], next(self._serial), math.inf)
        self[node] = self[like]._replace(place=place) if like else Origin(place, self[before].position, None)

    def describe(self, node: ir.Node) -> str:
        return f"{node.op_type} '{self[node].name or name_of(node)}'"
