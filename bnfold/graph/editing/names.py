"""The names of a model's tensors and nodes. A tensor's name means the same values in the original and in the result."""

from collections import Counter
from collections.abc import Callable

import onnx_ir as ir

from bnfold.graph.nodes import roots, subgraphs


class Names:
    def __init__(self, model: ir.Model) -> None:
        self.invented: set[str | None] = set()
        self._node_names: set[str | None] = set()
        self._suffixes: Counter[str] = Counter()
        self._deepest: dict[str | None, int] = {}  # for each name, the innermost level that defines it
        self._depth: dict[ir.Graph | None, int] = {}
        self._root: dict[ir.Graph | None, ir.Graph] = {}
        for root in roots(model):
            self._collect(root, root, 0)

    def _collect(self, graph: ir.Graph, root: ir.Graph, depth: int) -> None:
        self._root[graph], self._depth[graph] = root, depth
        names = [*graph.initializers, *(value.name for value in graph.inputs)]
        for node in graph:
            for inner in subgraphs(node):
                self._collect(inner, root, depth + 1)
            names += (value.name for value in node.outputs)
            self._node_names.add(node.name)
        self._deepest.update({name: max(depth, self._deepest.get(name, 0)) for name in names})

    def root_of(self, node: ir.Node) -> ir.Graph:
        """The main graph or the function that a node lies in."""
        return self._root[node.graph]

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._deepest or name in self._node_names:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._deepest[name] = 0
        self.invented.add(name)
        return name

    def unshadow(self) -> None:
        """Rename a subgraph's inputs and initializers that shadow an outer-scope tensor which it now reads."""
        reads: dict[ir.Graph | None, set[ir.Value]] = {}
        for graph in (graph for graph in reversed(self._depth) if graph is not None and self._depth[graph]):
            used = [value for node in graph for value in node.inputs if value]
            used += (value for node in graph for inner in subgraphs(node) for value in reads[inner])
            reads[graph] = {value for value in (*used, *graph.outputs) if value.graph is not graph}
            outer = {value.name for value in reads[graph]}
            for value in (*graph.inputs, *graph.initializers.values()):
                if value.name in outer:
                    value.name = self.fresh(str(value.name))

    def name_nodes(self, graphs: list[ir.Graph], must_stay: Callable[[ir.Node], bool]) -> None:
        """Give each node a name that no other node or tensor has, as some runtimes keep them all in one table."""
        nodes = [node for graph in graphs for node in graph]
        taken = {value.name for node in nodes for value in node.outputs}
        taken.update(value.name for graph in graphs for value in (*graph.inputs, *graph.initializers.values()))
        self._node_names.update(node.name for node in nodes)
        for node in nodes:
            if not node.name or (node.name in taken and not must_stay(node)):
                node.name = self.fresh(f"{node.name}_{node.op_type}" if node.name else node.op_type)
            taken.add(node.name)

    def can_move(self, value: ir.Value) -> bool:
        """Whether a tensor's name may be defined earlier, where it could clash with a subgraph's own."""
        return self._deepest.get(value.name, 0) <= self._depth[value.graph]
