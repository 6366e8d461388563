"""An edit is what a pass wants changed, and `commit` is the one place where it reaches the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import Precision
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import operand, required
from bnfold.graph.ops.batchnorm import write_norm
from bnfold.graph.ops.layers import needs_add, write_layer
from bnfold.graph.view import ModelView, Parameters

Edge = tuple[ir.Node, int]  # a node, and the index of one of its inputs
# A float64 array holds exact numbers, which are rounded to the type of the node's data. A tensor is stored as it is.
Operand: TypeAlias = "ir.Value | New | Array | ir.TensorProtocol | None"


@dataclass(frozen=True, eq=False)
class New:
    """The output of a node that is yet to be made. It goes just before the first place that needs it."""

    op_type: str
    inputs: Sequence[Operand]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    parameters: Parameters | None = None
    like: ir.Node | None = None  # the node that it takes over from, with its name and attributes

    @classmethod
    def copy(cls, node: ir.Node, source: Operand, parameters: Parameters | None = None) -> New:
        """A node as it is, but on another tensor and perhaps with other parameters."""
        return cls(node.op_type, [source, *node.inputs[1:]], parameters=parameters, like=node)


@dataclass
class Edit:
    """One rewrite. Whatever it leaves unread is removed."""

    parameters: dict[ir.Node, Parameters] = field(default_factory=dict)
    inputs: dict[Edge, Operand] = field(default_factory=dict)
    attributes: dict[ir.Node, Mapping[str, Any]] = field(default_factory=dict)  # a value of None removes one
    replacements: dict[ir.Value, Operand] = field(default_factory=dict)  # each by something with equal values
    changed: dict[ir.Value, None] = field(default_factory=dict)  # tensors whose values change; they are renamed
    inlined: dict[ir.Node, ir.Graph] = field(default_factory=dict)  # subgraphs that move to just before their nodes
    unread: Sequence[ir.Value] = ()  # tensors that were dead even before the edit
    counts: Mapping[str, int] = field(default_factory=dict)  # to be added to the report's fields of these names
    destinations: Sequence[ir.Node] = ()  # where the BatchNorms that it removes have gone
    notes: Sequence[str] = ()


def commit(model: ModelView, editor: Editor, edit: Edit) -> tuple[list[ir.Node], list[ir.Node]]:
    """Apply an edit, and bring names and shapes up to date. Returns the nodes that it changed, and those removed."""
    writer = _Writer(model, editor)
    edited = [*edit.parameters, *edit.attributes, *(node for node, _ in edit.inputs)]
    producers = (value.producer() for value in (*edit.changed, *edit.replacements))
    edited += (node for node in producers if node is not None and node.op_type != "Constant")
    for node, body in edit.inlined.items():
        editor.inline(node, body)
    for value in edit.changed:
        editor.rename(value)
    for node, attributes in edit.attributes.items():
        editor.set_attributes(node, attributes)
    for (node, index), new in edit.inputs.items():
        writer.set_input(node, index, new)
    for old, new in edit.replacements.items():
        editor.replace(old, writer.stand_in(old, new))
    for node, parameters in edit.parameters.items():
        writer.set_parameters(node, parameters)
    removed = editor.prune(edit.unread, model.is_spared)
    editor.refresh()
    return edited, removed


class _Writer:
    """Turns the operands of an edit into nodes and initializers."""

    def __init__(self, model: ModelView, editor: Editor) -> None:
        self._model, self._editor, self._analysis = model, editor, model.analysis
        self._made: dict[New, ir.Value] = {}

    def stand_in(self, old: ir.Value, new: Operand) -> ir.Value:
        if isinstance(new, ir.Value):
            return new
        node = old.producer()
        assert new is not None and node is not None
        if isinstance(new, New):
            return self.make(new, node)
        return self._editor.add_constant(old, ir.Tensor(new) if isinstance(new, np.ndarray) else new)

    def make(self, new: New, at: ir.Node) -> ir.Value:
        waiting = [new]  # a long sum is nested too deeply for recursion
        while waiting:
            if missing := [x for x in waiting[-1].inputs if isinstance(x, New) and x not in self._made]:
                waiting += reversed(missing)
            elif (ready := waiting.pop()) not in self._made:
                self._made[ready] = self._make(ready, at)
        return self._made[new]

    def _make(self, new: New, at: ir.Node) -> ir.Value:
        inputs = [self._made[x] if isinstance(x, New) else x for x in new.inputs]
        node = self._editor.add_node(
            at, new.op_type, [x if isinstance(x, ir.Value) else None for x in inputs], new.like
        )
        self._editor.set_attributes(node, new.attributes)
        for index, x in enumerate(inputs):
            if x is not None and not isinstance(x, ir.Value):
                self.set_input(node, index, x)
        parameters, bias = new.parameters, None
        if parameters:
            precision = self._model.precision(new.like.outputs[0] if new.like else required(node))
            if isinstance(parameters, Linear) and needs_add(self._analysis, node, parameters):
                bias = precision.rounded(parameters.bias).reshape(-1, *[1] * len(parameters.window.axes))
                parameters = replace(parameters, bias=0 * parameters.bias)
            self._write(node, parameters, precision)
        self._analysis.learn(node)
        return node.outputs[0] if bias is None else self._make(New("Add", [node.outputs[0], ir.Tensor(bias)]), at)

    def set_input(self, node: ir.Node, index: int, new: Operand) -> None:
        new = self.make(new, node) if isinstance(new, New) else new
        if index:
            self._model.exact.pop(node, None)
        if new is None or isinstance(new, ir.Value):
            self._editor.set_input(node, index, new)
        elif isinstance(new, np.ndarray) and new.dtype == np.float64:
            data = operand(node, index) or next(filter(None, node.inputs))
            self._editor.set_array(node, index, new, self._model.precision(data))
        else:
            self._editor.set_constant(node, index, ir.Tensor(new) if isinstance(new, np.ndarray) else new)

    def set_parameters(self, node: ir.Node, parameters: Parameters) -> None:
        if isinstance(parameters, Linear) and needs_add(self._analysis, node, parameters):
            self._editor.replace(node.outputs[0], self._make(New.copy(node, node.inputs[0], parameters), node))
        else:
            self._write(node, parameters, self._model.precision(node.outputs[0]))

    def _write(self, node: ir.Node, parameters: Parameters, precision: Precision) -> None:
        old = self._model.exact.get(node)
        if isinstance(parameters, Norm):
            write_norm(self._editor, node, parameters, precision)
        else:
            write_layer(self._editor, node, old if isinstance(old, Linear) else None, parameters, precision)
        self._model.exact[node] = parameters
