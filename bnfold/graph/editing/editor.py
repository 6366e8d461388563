"""Small edits that keep a graph valid and its analysis up to date. A tensor whose values change gets a new name."""

from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from typing import Any, cast

import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.precision import Precision
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.history import Origins
from bnfold.graph.editing.names import Names
from bnfold.graph.interface import hides_weights
from bnfold.graph.nodes import all_nodes, attribute, is_needed, name_of, op, operand, subgraphs, walk
from bnfold.graph.storage import every_graph, stored_in


class Editor:
    def __init__(self, model: ir.Model, analysis: Analysis) -> None:
        self.analysis, self.origins = analysis, Origins(model)
        self._main, self._names = model.graph, Names(model)
        self._stale: dict[ir.Node, None] = {}  # nodes whose outputs may have other shapes now
        self._unread: list[ir.Value | None] = []  # values that may no longer be needed

    def rename(self, value: ir.Value) -> None:
        """Rename a tensor whose values have changed, unless its name is already a generated one."""
        if value.name not in self._names.invented:
            value.name = self._names.fresh(f"{value.name}_folded")

    def add_node(
        self, at: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], like: ir.Node | None = None
    ) -> ir.Node:
        """A new node just before `at`. It takes the name of `like`, and its attributes if it is of the same type."""
        name = self._names.fresh(f"{at.outputs[0].name}_{op_type.lower()}")
        attributes = like.attributes.values() if like and like.op_type == op_type else ()
        node = ir.Node("", op_type, inputs, attributes, outputs=[ir.Value(name=name)], name="")
        if like:
            node.name, like.name, node.doc_string = like.name, "", like.doc_string  # no two nodes may share a name
            node.metadata_props.update(like.metadata_props)
        at.prepend(node)
        self.origins.insert(node, at, like)
        self._stale[node] = None
        return node

    def set_attributes(self, node: ir.Node, attributes: Mapping[str, Any]) -> None:
        """None removes an attribute."""
        for name, value in attributes.items():
            if value == attribute(node, name):
                continue
            self._stale[node] = None
            if value is None:
                del node.attributes[name]
            else:
                node.attributes.add(ir.convenience.convert_attribute(name, value))

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        if not (value and self.analysis.implies_the_same(node, index, value)):
            self._stale[node] = None
        self._unread.append(node.inputs[index])
        node.replace_input_with(index, value)

    def set_array(self, node: ir.Node, index: int, exact: Array, precision: Precision) -> None:
        """Make an input a new constant. Later edits start from the exact numbers, so they are rounded only once."""
        self.set_constant(node, index, ir.Tensor(precision.rounded(exact)), lambda: exact)

    def set_constant(
        self, node: ir.Node, index: int, tensor: ir.TensorProtocol, read: Callable[[], Array] | None = None
    ) -> None:
        old = operand(node, index) if self.analysis.is_constant(operand(node, index)) else None
        is_reusable = old and old.name in self._names.invented and len(old.uses()) == 1 and old.is_initializer()
        stem = f"{old.name}_folded" if old else f"{name_of(node)}_{index}"
        value = ir.Value(name=old.name if old and is_reusable else self._names.fresh(stem))
        self.analysis.learn_stored(value, tensor, read)
        self.set_input(node, index, value)
        if old and is_reusable:
            del self._main.initializers[old.name or ""]
        self._store(value, tensor, node)

    def add_constant(self, old: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        """An initializer, or in a function a Constant, to replace a computed tensor."""
        value, node = ir.Value(name=self._names.fresh(f"{old.name}_constant")), old.producer()
        assert node is not None
        self.analysis.learn_stored(value, tensor)
        self._store(value, tensor, node)
        return value

    def _store(self, value: ir.Value, tensor: ir.TensorProtocol, before: ir.Node) -> None:
        if self._names.root_of(before) is self._main:
            value.const_value = tensor
            self._main.register_initializer(value)
        else:  # a function has no initializers
            constant = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[value], name="")
            before.prepend(constant)
            self.origins.insert(constant, before)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new`, which holds the same numbers, stand in for `old`."""
        is_computed = new.producer() is not None and new.graph is old.graph and not new.is_graph_output()
        can_be_renamed = is_computed and self._names.can_move(old)
        if old.is_graph_output() and not can_be_renamed:
            node = old.producer()
            assert node is not None
            new, can_be_renamed = self.add_node(node, "Identity", [new]).outputs[0], True
        if old.is_graph_output() or (can_be_renamed and new.name in self._names.invented):
            new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
        if new.producer() in self._stale:
            self.analysis.inherit(new, old)
        elif self._is_better_known(new, old):
            self._stale.update(dict.fromkeys(old.consumers()))
        self.origins.rewired.update(old.consumers())
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._unread.append(old)

    def _is_better_known(self, new: ir.Value, old: ir.Value) -> bool:
        gains_rank = self.analysis.shape(old) is None and self.analysis.shape(new) is not None
        return gains_rank or (self.analysis.is_constant(new) and not self.analysis.is_constant(old))

    def inline(self, node: ir.Node, body: ir.Graph) -> None:
        """Inline a subgraph's nodes and initializers just before `node`, under unique names."""
        body.outputs.clear()
        for value in list(body.initializers.values()):
            del body.initializers[value.name or ""]
            value.name = self._names.fresh(value.name or "")
            self._store(value, value.const_value, node)  # type: ignore[arg-type]
        for inner in list(body):
            body.remove(inner)
            inner.name = inner.name and f"{name_of(node)}/{inner.name}"
            for value in inner.outputs:
                value.name = value.name and self._names.fresh(value.name)
            node.prepend(inner)

    def prune(self, unread: Sequence[ir.Value], must_stay: Callable[[ir.Node], bool]) -> list[ir.Node]:
        """Remove dead nodes, starting from `unread` and from what the edits have left unused. Returns them."""
        waiting, removed = self._unread, []
        waiting += unread
        while waiting:
            value = waiting.pop()
            if value is None or (graph := value.graph) is None or is_needed(value):
                continue
            if value.is_initializer():
                del graph.initializers[value.name or ""]
            elif (node := value.producer()) is not None and op(node) and not any(map(is_needed, node.outputs)):
                nodes = [*(inner for body in subgraphs(node) for inner in walk(body)), node]
                for gone in () if any(map(must_stay, nodes)) else nodes:
                    waiting += gone.inputs
                    gone.resize_inputs(0)
                    gone.graph.remove(gone)  # type: ignore[union-attr]
                    removed.append(gone)
        return removed

    def store_constants(self, must_stay: Callable[[ir.Node], bool]) -> None:
        """Turn Constant nodes into initializers, as converters and quantizers look for weights only among those."""
        model = self.origins.model
        for node in self.origins.present({"Constant"}):
            graph, value = cast(ir.Graph, node.graph), node.outputs[0]
            # A function has no initializers, and before IR version 4 a subgraph's would have to be inputs too.
            can_hold = graph is self._main or (self._names.root_of(node) is self._main and hides_weights(model))
            if (
                can_hold
                and self._names.can_move(value)
                and not (must_stay(node) or value.is_graph_output())
                and (tensor := stored_in(node)) is not None
            ):
                stored = ir.Value(name=value.name, const_value=tensor)
                self.analysis.learn_stored(stored, tensor)
                value.replace_all_uses_with(stored)
                graph.remove(node)
                graph.register_initializer(stored)
        self.origins.note_edit()

    def name_nodes(self, must_stay: Callable[[ir.Node], bool] = lambda _: False) -> None:
        self._names.name_nodes(every_graph(self.origins.model), must_stay)

    def finish(self) -> None:
        """Make the model fit to be saved. onnxruntime's optimizer trusts `value_info`, so none may be stale."""
        self._names.unshadow()
        for value in (value for node in all_nodes(self.origins.model) for value in node.outputs):
            if value.shape is not None and not value.is_graph_output():
                dims = self.analysis.shape(value)
                value.shape = None if dims is None else ir.Shape([d if isinstance(d, int) else None for d in dims])

    def refresh(self) -> None:
        """Bring shapes up to date, starting at the edited nodes and going on for as long as they change."""
        waiting = sorted((self.origins[node].place, node) for node in self._stale)
        while waiting:
            _, node = heappop(waiting)
            for value in self.analysis.relearn(node) if node.graph is not None else ():
                for reader in set(value.consumers()) - self._stale.keys():
                    self._stale[reader] = None
                    heappush(waiting, (self.origins[reader].place, reader))
        self._stale.clear()
        self.origins.note_edit()
