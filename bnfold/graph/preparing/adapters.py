"""The operators that onnx's converter gets wrong, or makes more complicated than they need be."""

from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.inserter import Inserter
from bnfold.graph.nodes import all_nodes, attribute, describe, op, required
from bnfold.graph.ops.settings import scales_of


class _Form(NamedTuple):
    """What a node is to be after the conversion."""

    name: str | None
    op_type: str
    attributes: dict[str, Any]
    numbers: dict[int, Array]  # new inputs, by index


class Adapters:
    """Edits a model in place, around its conversion."""

    def __init__(self, model: ir.Model, analysis: Analysis, target: int) -> None:
        self._model, self._analysis, self._inserter = model, analysis, Inserter(model, "opset")
        self._entered = range(analysis.opset + 1, target + 1)  # the opsets whose changes apply
        self._forms: dict[str | None, _Form] = {}  # by a node's temporary name, since the converter makes new nodes

    def before_conversion(self) -> None:
        for node in list(all_nodes(self._model)):
            match op(node):
                case "Scan" if 9 in self._entered:
                    raise BadInput(f"{describe(node)} has a batch axis, which no Scan after opset 8 has")
                case "Clip" | "Pad" if 11 in self._entered:
                    self._keep_type(node)
                case "Resize" if 11 in self._entered and attribute(node, "mode", "nearest") == "nearest":
                    self._keep_rounding(node)
                case "Hardmax" | "LogSoftmax" | "Softmax" if 13 in self._entered:
                    self._keep_single_axis(node)

    def after_conversion(self) -> None:
        self._inserter = Inserter(self._model, "opset")  # the converter has made up names too
        for node in list(all_nodes(self._model)):
            if form := self._forms.get(node.name):
                node.name, node.op_type = form.name, form.op_type
                node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(form.attributes)})
                for index, number in form.numbers.items():
                    node.resize_inputs(index + 1)
                    node.replace_input_with(index, self._inserter.stored(number))
            elif op(node) == "GroupNormalization" and 21 in self._entered:
                self._spread_over_channels(node)

    def _finish_later(self, node: ir.Node, attributes: dict[str, Any], numbers: dict[int, Array]) -> None:
        """After the conversion, give the node its present type and name again, and these attributes and inputs."""
        form = _Form(node.name, node.op_type, attributes, numbers)
        node.name = f"bnfold adapter {len(self._forms)}"
        self._forms[node.name] = form

    def _keep_type(self, node: ir.Node) -> None:
        """The converter turns a Clip's bounds and a Pad's value into float32 inputs, whatever the data's type."""
        dtype = self._analysis.info(required(node)).dtype
        if dtype not in (ir.DataType.FLOAT16, ir.DataType.DOUBLE) or attribute(node, "mode", "constant") != "constant":
            return
        numbers = {}
        for index, name in ({1: "min", 2: "max"} if op(node) == "Clip" else {2: "value"}).items():
            if name in node.attributes:
                with np.errstate(over="ignore"):  # the largest float32 stands for no bound, as infinity does
                    numbers[index] = np.array(node.attributes.pop(name).value, dtype.numpy())
        self._finish_later(node, {"mode": "constant"} if op(node) == "Pad" else {}, numbers)
        if op(node) == "Pad":
            node.attributes.add(ir.AttrString("mode", "edge"))  # which has no value to convert

    def _keep_rounding(self, node: ir.Node) -> None:
        """In opset 10, onnxruntime rounds up along an axis that shrinks, and down along one that grows.

        Later opsets round all axes one way, so a Resize that may do both becomes one that shrinks and one that grows.
        """
        source, given = required(node), required(node, 1)
        scales = scales_of(self._analysis, node, len(self._analysis.shape(source) or ()))
        if scales and all(scale is not None and scale >= 1 for scale in scales):
            return
        shrinking = node
        if not scales or any(scale is None or scale > 1 for scale in scales):
            add, one = self._inserter.add, np.ones(1, np.float32)
            shrunk = add(node, "Resize", source, add(node, "Min", given, one), mode="nearest")
            node.replace_input_with(0, shrunk)
            node.replace_input_with(1, add(node, "Max", given, one))
            shrinking = cast(ir.Node, shrunk.producer())
        self._finish_later(shrinking, {"nearest_mode": "ceil"}, {})

    def _keep_single_axis(self, node: ir.Node) -> None:
        """Before opset 13 these work on `axis` and all later axes together, and from then on along one axis.

        If at most one of those axes is longer than 1, that is the same, and the converter need not flatten the input.
        """
        shape, axis = self._analysis.shape(required(node)), attribute(node, "axis", 1)
        if axis != -1:
            if not shape or not -len(shape) <= axis < len(shape):
                return
            axis, *others = [each for each in range(axis % len(shape), len(shape)) if shape[each] != 1] or [axis]
            if others:
                return
        self._finish_later(node, {"axis": axis}, {})
        node.op_type = "Identity"  # a disguise, so that the converter leaves the node alone
        node.attributes.clear()

    def _spread_over_channels(self, node: ir.Node) -> None:
        """Before opset 21 the scale and the bias have one number for each group, and from then on for each channel."""
        add = self._inserter.add
        channels = add(node, "Shape", required(node), start=1, end=2)
        for index in (1, 2):
            column = add(node, "Reshape", required(node, index), np.array([-1, 1]))
            repeats = add(node, "Div", channels, add(node, "Shape", column, end=1))
            table = add(node, "Expand", column, repeats)
            node.replace_input_with(index, add(node, "Reshape", table, np.array([-1])))
