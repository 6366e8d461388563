"""Writing a scheme as standard QuantizeLinear and DequantizeLinear nodes, which runtimes fuse into int8 kernels.

A tensor may be needed in three forms: *plain* as it was, *scaled* by its channels' gains, and scaled and *rounded* to
its grid. Layers take the gains in, as they would a BatchNorm's scale. Only an operator that can neither do that nor
pass them on needs a Mul.
"""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, Array
from bnfold.algebra.combine import identity
from bnfold.algebra.dims import fixed
from bnfold.algebra.linear import Linear
from bnfold.algebra.rounding import rounded
from bnfold.algebra.statistics import Statistics
from bnfold.algebra.steps import UINT8_MAX
from bnfold.files.load import ModelFile
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import attribute, op, readers, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView
from bnfold.quantization.operations import Kind, Operation
from bnfold.quantization.scheme import Grid, Scheme
from bnfold.quantization.subject import Copy, Subject
from bnfold.rewrite.edit import Edit, New, Operand, commit

_HARD_SIGMOID = Affine(1 / 6, 1 / 2)
_ZERO_TO_ONE = Grid(1 / UINT8_MAX, 0)
_SIGMOID_INPUT = Grid(0.05, 128)  # beyond 6.4 on either side, a Sigmoid rounds to 0 or 1 in 8 bits


def write(subject: Subject, statistics: dict[ir.Value, Statistics], scheme: Scheme) -> ModelFile:
    return _Writer(subject, statistics, scheme).file()


class _Writer:
    """Goes through the float model's nodes in order, and collects one edit that turns a copy of it into QDQ."""

    def __init__(self, subject: Subject, statistics: dict[ir.Value, Statistics], scheme: Scheme) -> None:
        self._subject, self._statistics, self._scheme = subject, statistics, scheme
        self._copy, self._edit = Copy(subject), Edit()
        self._gated = {each.node: each for each in subject.operations if each.kind is Kind.GATE}
        self._in_int8 = {node: each for each in scheme.operations for node in each.nodes}
        self._scaled: dict[ir.Value, Operand] = {}
        self._rounded: dict[ir.Value, Operand] = {}
        self._integers: set[ir.Value] = set()  # the tensors that int8 kernels make

    def file(self) -> ModelFile:
        for node in self._subject.graph:
            if node not in self._in_int8:
                self._rewrite_in_float(node)
            elif node is self._in_int8[node].nodes[-1]:
                self._rewrite_in_int8(self._in_int8[node])
        model = self._copy.model
        editor = Editor(model, Analysis(model))
        commit(ModelView(editor.analysis, editor.origins), editor, self._edit)
        editor.name_nodes()
        editor.finish()
        return self._copy.file("the int8 model")

    def _rewrite_in_float(self, node: ir.Node) -> None:
        if not any(value in self._scheme.gains for value in (*node.inputs, *node.outputs)):
            return
        twin, result = self._copy.nodes[node], node.outputs[0]
        if layer := self._subject.channels.layers.get(node):
            data, undoing = self._nearest_form(required(node))
            self._define(result, New.copy(twin, data, layer.before(undoing).after(self._scheme.gain(result))))
        elif node in self._subject.channels.norms and result in self._scheme.gains:
            constants = (self._subject.view.analysis.constant(value) for value in node.inputs[1:])
            parameters = [self._scheme.gain(result)(each) for each in constants if each is not None]
            self._define(result, New(node.op_type, [self._plain(required(node)), *parameters], like=twin))
        elif gated := self._gated.get(node):
            data, undoing = self._nearest_form(gated.inputs[0])
            gate = _times(self._plain(gated.inputs[1]), undoing.then(self._scheme.gain(result)))
            self._define(result, New("Mul", [data, gate], like=twin))
        elif node in self._scheme.carriers and result in self._scheme.gains:
            carried = {link.source for link in self._subject.channels.links[node]}
            inputs = [x and (self._scaled_form(x) if x in carried else self._plain(x)) for x in node.inputs]
            self._define(result, New(node.op_type, inputs, like=twin))

    def _rewrite_in_int8(self, operation: Operation) -> None:
        inputs = [self._rounded_form(value) for value in operation.inputs]
        for value, result in zip(operation.outputs, self._kernel(operation, inputs), strict=True):
            if not operation.gives_floats:
                self._rounded[value] = result = _on_grid(result, self._scheme.grids[value])
                self._integers.add(value)
            self._define(value, result)

    def _kernel(self, operation: Operation, inputs: list[Operand]) -> list[New]:
        node, twin, source = operation.node, self._copy.nodes[operation.node], operation.inputs[0]
        if operation.layer:
            layer = operation.layer.after(self._scheme.gain(operation.outputs[0]))
            return [self._layer(source, layer, twin)]
        if operation.kind is Kind.SWISH:
            gate = _on_grid(self._gate(operation), _ZERO_TO_ONE)
            return [New("Mul", [inputs[0], gate], like=self._copy.nodes[operation.nodes[-1]])]
        if operation.kind is Kind.MEAN:
            return [New("GlobalAveragePool", inputs, like=twin)]
        if op(node) == "Split":
            axis = attribute(node, "axis", 0)
            lengths = fixed((self._subject.view.analysis.shape(value) or ())[axis] for value in node.outputs) or ()
            bounds = pairwise(accumulate(lengths, initial=0))
            return [New("Slice", [inputs[0], *np.array([[start], [end], [axis]])]) for start, end in bounds]
        settings = [value and self._plain(value) for value in node.inputs[len(inputs) :]]
        return [New(node.op_type, [*inputs, *settings], like=twin)]

    def _gate(self, operation: Operation) -> New:
        """The gate of a HardSwish or a SiLU. A depthwise 1x1 Conv is the cheapest way to undo the gains in int8."""
        source = operation.inputs[0]
        plain = identity(self._subject.channels.count(source), self._rank(source) - 2)
        if op(operation.node) == "HardSwish":  # saturation then does the clipping
            return self._layer(source, plain.after(_HARD_SIGMOID))
        if self._scheme.gain(source).is_identity:
            return New("Sigmoid", [self._rounded_form(source)])
        return New("Sigmoid", [_on_grid(self._layer(source, plain), _SIGMOID_INPUT)])

    def _rank(self, value: ir.Value) -> int:
        return len(self._subject.view.analysis.shape(value) or ())

    def _layer(self, source: ir.Value, layer: Linear, like: ir.Node | None = None) -> New:
        data, scale = self._rounded_form(source), np.float32(self._scheme.grids[source].scale)
        mean = self._statistics[source].mean * self._scheme.gain(source).scale.ravel()
        weights, steps, bias = rounded(layer.before(self._undoing(source)), float(scale), mean)
        if op(like) == "MatMul" and self._rank(source) > 2:
            product = New("MatMul", [data, _dequantized(weights.T.copy(), steps, axis=1)], like=like)
            # With a bias of one axis, onnxruntime would join the two nodes into a Gemm that it then runs in float.
            offsets = (bias * (steps * scale).astype(np.float64)).reshape(*[1] * (self._rank(source) - 1), -1)
            return New("Add", [product, offsets]) if layer.bias.any() else product
        inputs = [data, _dequantized(weights, steps), _dequantized(bias, steps * scale)]
        if op(like) in ("Gemm", "MatMul"):
            return New("Gemm", inputs, {"alpha": None, "beta": None, "transB": 1}, like=like)
        return New("Conv", inputs, {} if op(like) == "Conv" else _window(layer), like=like)

    def _define(self, value: ir.Value, scaled: New) -> None:
        """Record the node that gives a tensor in scaled form. Float readers get it with the gains undone."""
        self._scaled[value] = scaled
        gain, plain = self._scheme.gain(value), _times(scaled, self._undoing(value))
        # Several readers may be a SiLU or a GELU that is spelled out, which onnxruntime should go on fusing.
        if sum(node not in self._in_int8 for node in readers(value)) > 1:
            if not gain.is_identity:  # onnxruntime does not recognize a GELU behind a Mul
                plain = New("Div", [scaled, gain.scale])
            elif value in self._integers:  # onnxruntime would give each reader a DequantizeLinear of its own
                plain = _fence(scaled)
        self._edit.replacements[self._copy.values[value]] = plain

    def _nearest_form(self, value: ir.Value) -> tuple[Operand, Affine]:
        """The tensor in the form that costs no further node, and the transform that would make that form plain."""
        return (self._scaled[value], self._undoing(value)) if value in self._scaled else (self._plain(value), IDENTITY)

    def _plain(self, value: ir.Value) -> Operand:
        twin = self._copy.values[value]
        return self._edit.replacements.get(twin, twin)

    def _scaled_form(self, value: ir.Value) -> Operand:
        return self._scaled.get(value) or _times(self._plain(value), self._scheme.gain(value))

    def _rounded_form(self, value: ir.Value) -> Operand:
        if value not in self._rounded:
            scaled = self._scaled_form(value)
            fenced = _fence(scaled) if self._needs_fence(value) else scaled
            self._rounded[value] = _on_grid(fenced, self._scheme.grids[value])
        return self._rounded[value]

    def _needs_fence(self, value: ir.Value) -> bool:
        """Whether a QuantizeLinear here would make onnxruntime convert the float node before it to int8 as well.

        It would then round a layer's weights with one step for all, or run a MaxPool ten times slower.
        """
        node = value.producer()
        while op(node) in ("Relu", "Clip") and node is not None:
            node = required(node).producer()
        if node is None or node in self._in_int8:
            return False
        return op(node) == "MaxPool" or (has(node, Tag.LAYER) and required(node) in self._integers)

    def _undoing(self, value: ir.Value) -> Affine:
        return IDENTITY.undoing(self._scheme.gain(value))


def _times(source: Operand, gain: Affine) -> Operand:
    return source if gain.is_identity else New("Mul", [source, gain.scale])


def _fence(source: Operand) -> New:
    """A Sum of one tensor does nothing, but no runtime fuses across it."""
    return New("Sum", [source])


def _on_grid(source: Operand, grid: Grid) -> New:
    settings = np.array(grid.scale, np.float32), np.array(grid.zero_point, np.uint8)
    return New("DequantizeLinear", [New("QuantizeLinear", [source, *settings]), *settings])


def _dequantized(codes: Array, steps: Array, axis: int = 0) -> New:
    zero_points = [np.zeros(steps.shape, np.int8)] if codes.dtype == np.int8 else []
    return New("DequantizeLinear", [codes, steps, *zero_points], {"axis": axis})


def _window(layer: Linear) -> dict[str, Any]:
    kernel, strides, dilations, *_ = zip(*layer.window.axes, strict=True)
    settings = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": layer.window.pads}
    return settings | {"group": layer.groups}
