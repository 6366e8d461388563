"""Which input of a model takes the preprocessing, along which axis, and the nodes that do it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.names import Names
from bnfold.graph.interface import fed_inputs
from bnfold.graph.nodes import readers
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import PRECISION_OF

_COLORS = 3
_LABELS = {"Sub": "input_mean", "Div": "input_std", "Gather": "reverse_channels"}


@dataclass(frozen=True)
class Preprocessing:
    """Subtracts, divides, and only then reverses, so that nothing stands between the reversal and the first layer."""

    input: str
    axis: int
    constants: dict[str, Array]  # of Sub and Div, in the raw input's order
    order: Array | None

    @classmethod
    def of(cls, model: ir.Model, mean: Array, std: Array, reverse: bool) -> Preprocessing:
        """`mean` and `std` have one number, or one for each channel in the model's own order."""
        analysis, count = Analysis(model), max(mean.size, std.size)
        value = _chosen_input(analysis, fed_inputs(model.graph), count if count > 1 else _COLORS if reverse else None)
        dtype, shape = analysis.info(value)
        axis, tail = _channel_axis(analysis, value, count) if count > 1 or reverse else 0, len(shape or ())
        constants = {}
        for op_type, values, neutral in (("Sub", mean, 0), ("Div", std, 1)):
            if values.max() > (limits := np.finfo(dtype.numpy())).max or values.min() < limits.min:
                raise BadInput(f"input '{value.name}' is {limits.dtype}, which cannot hold {abs(values).max():g}")
            if (values != neutral).any():
                dims = (-1, *(1,) * (tail - axis - 1)) if values.size > 1 else ()
                constants[op_type] = (values[::-1] if reverse else values).reshape(dims).astype(dtype.numpy())
        channels = cast(int, shape[axis]) if reverse and shape else 1  # only a fixed axis is chosen
        return cls(str(value.name), axis, constants, np.arange(channels)[::-1] if channels != 1 else None)

    def nodes(self, model: ir.Model) -> list[onnx.NodeProto]:
        """They go in front of the graph, and the last one gives what the input used to hold."""
        names, nodes, source = Names(model), [], self.input
        for op_type, array in (self.constants | ({} if self.order is None else {"Gather": self.order})).items():
            constant, result = names.fresh(f"{_LABELS[op_type]}_values"), names.fresh(_LABELS[op_type])
            axis = self.axis if op_type == "Gather" else None
            nodes.append(onnx.helper.make_node("Constant", [], [constant], value=onnx.numpy_helper.from_array(array)))
            nodes.append(onnx.helper.make_node(op_type, [source, constant], [source := result], axis=axis))
        return nodes

    def undo(self, x: Array) -> Array:
        raw = np.float64(1) * (x if self.order is None else np.flip(x, self.axis))
        return np.ascontiguousarray(raw * self.constants.get("Div", 1) + self.constants.get("Sub", 0), x.dtype)


def _chosen_input(analysis: Analysis, inputs: list[ir.Value], channels: int | None) -> ir.Value:
    floats = [value for value in inputs if analysis.info(value).dtype in PRECISION_OF]
    if not floats:
        found = ", ".join(f"'{value.name}' is {analysis.info(value).dtype.name.lower()}" for value in inputs)
        raise BadInput(f"preprocessing needs an input of float16, 32 or 64, but {found or 'the model has no input'}")
    value, *others = [value for value in floats if channels in (analysis.shape(value) or ())[1:]] or floats
    if others:
        names = " and ".join(f"'{each.name}'" for each in (value, *others))
        raise BadInput(f"cannot tell which input to preprocess: {names} are all candidates")
    if value.is_graph_output():
        raise BadInput(f"cannot preprocess '{value.name}', as it is also an output")
    return value


def _channel_axis(analysis: Analysis, value: ir.Value, count: int) -> int:
    """Channels come first or last, with or without a batch before them."""
    shape = analysis.shape(value) or ()
    axes = {1, len(shape) - 1} if len(shape) > 1 else set(range(len(shape)))
    if len(shape) > 1 and any(has(node, Tag.CHANNELS_FIRST) for node in readers(value)):
        axes = {1}
    elif len(shape) == 3 and count in (1, _COLORS) and _COLORS not in shape[1:]:
        axes.add(0)
    wanted = count if count > 1 or len(axes) == 1 else _COLORS
    found = [axis for axis in axes if isinstance(shape[axis], int) and wanted in (1, shape[axis])]
    if len(found) == 1:
        return found[0]
    described = f"input '{value.name}', of shape [{', '.join(str(d) if isinstance(d, int) else '?' for d in shape)}]"
    if found or count == 1 or not any(isinstance(shape[axis], int) for axis in axes):
        raise BadInput(f"cannot tell which axis holds the channels of {described}")
    raise BadInput(f"there are {count} values of mean or std, which is not the number of channels of {described}")
