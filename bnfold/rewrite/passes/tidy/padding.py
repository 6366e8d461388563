"""A Pad of zeros goes into the Convs and average pools that are its only readers, unless that would slow them down."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.window import Window
from bnfold.graph.nodes import op, operand, required
from bnfold.graph.ops.layers import read_pool, spatial_sizes
from bnfold.graph.ops.settings import padding_of
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.base import Tidying
from bnfold.rewrite.policy.runtimes import keeps_speed_with_padding


class AbsorbPadding(Tidying):
    name = "pads"
    op_types = frozenset({"Pad"})

    def plan(self, node: ir.Node) -> Edit | None:
        uses = node.outputs[0].uses()
        if not uses or node.outputs[0].is_graph_output() or any(index for _, index in uses):
            return None
        before, after, fill = padding_of(self.analysis, node)
        if fill != 0 or any(before[:2] + after[:2]) or min(before + after) < 0:
            return None
        edit = Edit(inputs=dict.fromkeys(uses, required(node)))
        for reader, _ in uses:
            window = self._window(reader).padded(before[2:], after[2:])
            if op(reader) == "Conv":
                if not self._keeps_speed(node, reader, window):
                    return self._kept_apart(node)
                edit.parameters[reader] = replace(self.model.layer(reader), window=window)
            elif any(max(taps.before, taps.after) >= taps.number for taps in window.axes):
                raise Blocked("is wider than a pool's window")
            else:
                edit.attributes[reader] = {"auto_pad": None, "pads": window.pads, "count_include_pad": 1}
        return edit

    def _keeps_speed(self, pad: ir.Node, conv: ir.Node, window: Window) -> bool:
        layer = self.model.layer(conv)
        sizes, padded_sizes = (spatial_sizes(self.analysis.shape(required(x)), len(window.axes)) for x in (pad, conv))
        return keeps_speed_with_padding(layer, padded_sizes, replace(layer, window=window), sizes)

    def _kept_apart(self, pad: ir.Node) -> Edit | None:
        """onnxruntime absorbs a Pad itself as it loads a model, unless the fill is an input with an empty name."""
        is_marked = len(pad.inputs) > 2 and pad.inputs[2] is None
        return None if is_marked or "pads" in pad.attributes else Edit(inputs={(pad, 2): None})

    def _window(self, node: ir.Node) -> Window:
        self.model.check_editable(node)
        self.model.precision(node.outputs[0])
        window = (self.model.layer(node) if op(node) == "Conv" else read_pool(self.analysis, node)).window
        if not window.is_explicit:
            raise Blocked("has padding that depends on its input's size")
        return window


class PadEveryAxis(Tidying):
    """onnxruntime's optimizer breaks a Pad that has `axes` if a Transpose comes right before it, as after a fold."""

    name = "pads"
    op_types = frozenset({"Pad"})

    def plan(self, node: ir.Node) -> Edit | None:
        if not operand(node, 3):
            return None
        before, after, _ = padding_of(self.analysis, node)
        inputs: list[Operand] = [required(node), np.array(before + after, np.int64), *filter(None, node.inputs[2:3])]
        return Edit(replacements={node.outputs[0]: New("Pad", inputs, like=node)})
