"""The one place where an edit reaches the graph."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import Precision
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import operand, required
from bnfold.graph.ops.batchnorm import write_norm
from bnfold.graph.ops.layers import needs_add, write_layer
from bnfold.graph.view import ModelView, Parameters
from bnfold.rewrite.edit import Edit, New, Operand


class Effects(NamedTuple):
    edited: list[ir.Node]
    removed: list[ir.Node]


def commit(model: ModelView, editor: Editor, edit: Edit) -> Effects:
    """Apply an edit, rename what it changes, and bring the shapes after it up to date."""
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
    removed = editor.prune(edit.unread, lambda node: model.origins[node].position not in model.spared)
    editor.refresh()
    return Effects(edited, removed)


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
