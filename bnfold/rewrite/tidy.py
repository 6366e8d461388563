"""Removes operators that folding has made needless, or that a Conv can do by itself."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.window import Window
from bnfold.graph.constants import RESHAPES
from bnfold.graph.network import Network
from bnfold.graph.nodes import attribute, op, operand, required, sole_reader
from bnfold.graph.ops.layers import read_pool
from bnfold.graph.ops.pad import padding_of

_LONGEST_CHAIN = 4


def cancel_layout(network: Network, value: ir.Value) -> list[ir.Node]:
    """Cancel the reshapes or transposes that now meet at `value`, working outward. Returns the nodes it edited."""
    edited: list[ir.Node] = []
    waiting = [value]
    while waiting:
        value = waiting.pop()
        for node in value.consumers():
            if node.graph is None or node.inputs[0] is not value or not network.is_editable(node):
                continue
            if (source := _undone_reshape(network, node) or _undone_transpose(network, node)) is not None:
                network.editor.replace(node.outputs[0], source)
                edited.append(node)
                waiting.append(source)
    return edited


def _earlier(network: Network, node: ir.Node, kinds: frozenset[str]) -> ir.Node | None:
    earlier = required(node).producer()
    both = earlier is not None and op(node) in kinds and op(earlier) in kinds and network.is_editable(earlier)
    return earlier if both else None


def _undone_reshape(network: Network, node: ir.Node) -> ir.Value | None:
    shape, first = network.analysis.shape(node.outputs[0]), node
    for _ in range(_LONGEST_CHAIN):
        if shape is None or (earlier := _earlier(network, first, RESHAPES)) is None:
            break
        if network.analysis.shape(required(first := earlier)) == shape:
            return required(first)
    return None


def _undone_transpose(network: Network, node: ir.Node) -> ir.Value | None:
    if (first := _earlier(network, node, frozenset({"Transpose"}))) is None:
        return None
    if (shape := network.analysis.shape(required(first))) is None:
        return None
    axes = range(len(shape))
    inner, outer = (attribute(each, "perm") or axes[::-1] for each in (first, node))
    order = [inner[axis] for axis in outer]
    if order == list(axes):
        return required(first)
    if sole_reader(first.outputs[0]):
        node.attributes.add(ir.AttrInt64s("perm", order))
        network.editor.set_input(node, 0, required(first))
    return None


def drop_idle_slice(network: Network, node: ir.Node) -> list[ir.Node]:
    """Remove a Slice that takes everything, which still costs a copy and a change of layout. Returns it, if so."""
    if not network.is_editable(node) or node.outputs[0].is_graph_output():
        return []
    analysis, steps = network.analysis, operand(node, 4)
    shape, is_forward = analysis.shape(required(node)), steps is None or np.all(analysis.constant(steps) == 1)
    if shape is None or shape != analysis.shape(node.outputs[0]) or not is_forward:
        return []
    network.editor.replace(node.outputs[0], required(node))
    return [node]


def absorb_padding(network: Network, pad: ir.Node) -> list[ir.Node]:
    """Move a Pad of zeros into the Convs and average pools that are its only readers. Returns those."""
    nodes = [node for node, _ in pad.outputs[0].uses()]
    if pad.outputs[0].is_graph_output() or any(index for _, index in pad.outputs[0].uses()):
        return []
    try:
        network.check_editable(pad)
        before, after, fill = padding_of(network.analysis, pad)
        if fill != 0 or any(before[:2] + after[:2]) or min(before + after) < 0:
            return []
        windows = [_window(network, node).padded(before[2:], after[2:]) for node in nodes]
    except Blocked:
        return []
    pools = [window for node, window in zip(nodes, windows, strict=True) if op(node) == "AveragePool"]
    if any(max(taps.before, taps.after) >= taps.number for window in pools for taps in window.axes):
        return []
    source = required(pad)
    for node, window in zip(nodes, windows, strict=True):
        if op(node) == "Conv":
            network.set_unit(node, replace(network.layer(node), window=window))
        else:
            node.attributes.pop("auto_pad", None)
            node.attributes.add(ir.AttrInt64s("pads", window.pads))
            node.attributes.add(ir.AttrInt64("count_include_pad", 1))
        network.editor.set_input(node, 0, source)
    return nodes


def _window(network: Network, node: ir.Node) -> Window:
    network.check_editable(node)
    network.precision(node.outputs[0])
    window = network.layer(node).window if op(node) == "Conv" else read_pool(network.analysis, node).window
    if window.special:
        raise Blocked("has padding that depends on its input's size")
    return window


TIDIERS = {"Slice": drop_idle_slice, "Pad": absorb_padding}
