"""Edits that keep a graph valid, and keep the rule that one name always means one value."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.precision import Precision
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import name_of, op, operand, roots, subgraphs
from bnfold.graph.shapes import Info


class Editor:
    def __init__(self, model: ir.Model, analysis: Analysis) -> None:
        self.model, self.analysis = model, analysis
        # A node's place in the original order. A node that is new or moved takes that of the one it replaces.
        self.position: dict[ir.Node, int] = {}
        self.original_name: dict[ir.Node, str] = {}
        self._root: dict[ir.Graph | None, ir.Graph] = {}
        self._invented: set[str | None] = set()
        self._suffixes: Counter[str] = Counter()
        self._deepest: dict[str | None, int] = {}  # for each name, the innermost level that defines it
        self._depth: dict[ir.Graph | None, int] = {}
        for root in roots(model):
            self._survey(root, root, 0)

    def _survey(self, graph: ir.Graph, root: ir.Graph, depth: int) -> None:
        self._root[graph], self._depth[graph] = root, depth
        names = [*graph.initializers, *(value.name for value in graph.inputs)]
        for node in graph:
            for inner in subgraphs(node):
                self._survey(inner, root, depth + 1)
            self.position[node] = len(self.position)
            self.original_name[node] = name_of(node)
            names += (value.name for value in node.outputs)
        self._deepest.update({name: max(depth, self._deepest.get(name, 0)) for name in names})

    def describe(self, node: ir.Node) -> str:
        """A node as the user knows it from the original file."""
        return f"{node.op_type} '{self.original_name.get(node) or name_of(node)}'"

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self._deepest:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._deepest[name] = 0
        self._invented.add(name)
        return name

    def rename(self, value: ir.Value) -> None:
        """Give up the name of a tensor whose numbers have changed."""
        if value.name not in self._invented:
            value.name = self.fresh_name(f"{value.name}_folded")

    def add_node(
        self, at: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], like: ir.Node | None = None
    ) -> ir.Node:
        """A new node just before `at`, with the attributes of `like`."""
        name = self.fresh_name(f"{at.outputs[0].name}_{op_type.lower()}")
        node = ir.Node("", op_type, inputs, like.attributes if like else (), outputs=[ir.Value(name=name)], name="")
        at.prepend(node)
        self.position[node] = self.position[at]
        self.analysis.learn(node)
        return node

    def move(self, node: ir.Node, before: ir.Node) -> None:
        before.prepend(node)
        self.position[node] = self.position[before]

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        self.prune([old])

    def set_array(self, node: ir.Node, index: int, exact: Array, precision: Precision) -> None:
        """Make an input a new constant. Later edits start from the exact numbers, so they are rounded only once."""
        self.set_constant(node, index, ir.Tensor(precision.rounded(exact)), lambda: exact)

    def set_constant(self, node: ir.Node, index: int, tensor: ir.TensorProtocol, read: Callable[[], Array]) -> None:
        old = operand(node, index) if self.analysis.is_constant(operand(node, index)) else None
        reusable = old and old.name in self._invented and len(old.uses()) == 1
        stem = f"{old.name}_folded" if old else f"{name_of(node)}_{index}"
        value = ir.Value(name=old.name if old and reusable else self.fresh_name(stem))
        self.set_input(node, index, value)
        self.analysis.add(value, Info(tensor.dtype, tuple(tensor.shape.numpy())), read)
        if (root := self._root[node.graph]) is self.model.graph:
            value.const_value = tensor
            root.register_initializer(value)
        else:  # a function has no initializers
            constant = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[value], name="")
            node.prepend(constant)
            self.position[constant] = self.position[node]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new`, which holds the same numbers, stand in for `old`, and remove what only served `old`."""
        node = old.producer()
        assert node is not None
        # Defined any earlier, the name could clash with a subgraph's own.
        is_free = self._deepest.get(old.name, 0) <= self._depth[old.graph]
        can_be_renamed = is_free and new.producer() is not None and new.graph is old.graph and not new.is_graph_output()
        if old.is_graph_output() and not can_be_renamed:
            new, can_be_renamed = self.add_node(node, "Identity", [new]).outputs[0], True
        if old.is_graph_output() or (can_be_renamed and new.name in self._invented):
            new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.prune([old])

    def prune(self, values: Iterable[ir.Value | None]) -> None:
        """Remove these values if nothing needs them, and then whatever only they needed."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if value is None or (graph := value.graph) is None or _is_needed(value):
                continue
            if value.is_initializer():
                del graph.initializers[value.name or ""]
            elif (node := value.producer()) is not None and _is_idle(node):
                waiting += node.inputs
                node.resize_inputs(0)
                graph.remove(node)


def _is_idle(node: ir.Node) -> bool:
    return bool(op(node)) and not subgraphs(node) and not any(map(_is_needed, node.outputs))


def _is_needed(value: ir.Value) -> bool:
    return value.is_graph_output() or value.is_graph_input() or bool(value.uses())
