"""Channels of zeros that bring a depthwise Conv to a width for which int8 has a fast kernel. It is exact."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.linear import Linear, Weights
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import attribute, op, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView
from bnfold.quantization.costs import DEPTHWISE_CHANNELS
from bnfold.rewrite.edit import Edit, commit


def pad_channels(view: ModelView, editor: Editor, graph: ir.Graph) -> None:
    seen: set[ir.Value] = set()
    for node in list(graph):
        is_depthwise = op(node) == "HardSwish" or (op(node) == "Conv" and attribute(node, "group", 1) > 1)
        shape = view.analysis.shape(node.outputs[0]) if is_depthwise else None
        if not shape or len(shape) < 3 or not isinstance(count := shape[1], int) or node.outputs[0] in seen:
            continue
        if missing := -count % DEPTHWISE_CHANNELS:
            try:
                commit(view, editor, _padded(view, node.outputs[0], missing, seen))
            except Blocked:
                continue
    editor.finish()


def _padded(view: ModelView, start: ir.Value, missing: int, seen: set[ir.Value]) -> Edit:
    """Follow the channels both ways, up to the dense Convs that make them and read them."""
    edit, tensors, shape = Edit(), [start], view.analysis.shape(start) or ()
    for value in tensors:
        seen.add(value)
        own, maker = view.analysis.shape(value) or (), value.producer()
        if value.is_graph_output() or maker is None or len(own) != len(shape) or own[1] != shape[1]:
            raise Blocked("has channels that must stay as they are")
        edit.changed[value] = None
        for node in (maker, *value.consumers()):
            view.check_editable(node)
            if op(node) == "Conv":
                layer = edit.parameters.get(node) or view.layer(node)
                assert isinstance(layer, Linear)
                if view.layer(node).groups == 1:
                    edit.parameters[node] = _with_zeros(layer, 1 if node is maker else 2, missing)
                    continue
                if layer.weights.shape[1:3] != (1, 1):
                    raise Blocked("has groups of several channels")
                edit.parameters[node] = _with_zeros(view.layer(node), 0, missing)
            tensors += (each for each in dict.fromkeys(_joined_by(view, node)) if each not in tensors)
    return edit


def _joined_by(view: ModelView, node: ir.Node) -> Iterator[ir.Value]:
    """The tensors around a node that have the same channels."""
    analysis = view.analysis
    yield node.outputs[0]
    if op(node) == "Conv" or (op(node) == "ReduceMean" and _spares_channels(view, node)):
        yield required(node)
    elif len(node.outputs) == 1 and (has(node, Tag.POOL) or _stays_finite(view, node)):
        for value in filter(None, node.inputs):
            if not (analysis.is_constant(value) and set(analysis.shape(value) or ()) <= {1}):
                yield value
    else:
        raise Blocked("does not work on each channel by itself")


def _stays_finite(view: ModelView, node: ir.Node) -> bool:
    """Whether a node is elementwise and cannot turn the added zeros into NaNs, which zero weights would pass on."""
    if op(node) == "Div":
        return view.analysis.is_constant(node.inputs[1])
    return has(node, Tag.ELEMENTWISE) and has(node, Tag.MONOTONIC) and op(node) != "Pow"


def _spares_channels(view: ModelView, node: ir.Node) -> bool:
    before, after = (view.analysis.shape(value) or () for value in (required(node), node.outputs[0]))
    return before[:2] == after[:2] and len(before) == len(after) and after[1] != 1


def _with_zeros(layer: Linear, axis: int, count: int) -> Linear:
    """The layer with `count` more groups (axis 0), outputs (1) or inputs (2), all with weights of zero."""
    weights = layer.scaled_weights(np.float32)
    weights = np.pad(weights, [(0, count * (each == axis)) for each in range(weights.ndim)])
    return Linear(Weights.of(weights), layer.window, np.pad(layer.bias, (0, count * (axis < 2))))
