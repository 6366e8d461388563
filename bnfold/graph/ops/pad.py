"""The Pad operator, in the forms that its versions take."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import attribute, operand, required


class Padding(NamedTuple):
    before: tuple[int, ...]
    after: tuple[int, ...]
    fill: float | None  # None where the border repeats the tensor's own numbers


def padding_of(analysis: Analysis, node: ir.Node) -> Padding:
    rank = len(analysis.shape(required(node)) or ())
    if not rank or not all(analysis.is_constant(value) for value in node.inputs[1:] if value):
        raise Blocked("has settings that are computed at run time", Cause.OPEN)
    pads, fill, axes = (analysis.constant(operand(node, index)) for index in (1, 2, 3))
    amounts = np.zeros((2, rank), int)
    amounts[:, slice(None) if axes is None else axes] = np.reshape(attribute(node, "pads", pads), (2, -1))
    before, after = map(tuple, amounts.tolist())
    if attribute(node, "mode", "constant") != "constant":
        return Padding(before, after, None)
    return Padding(before, after, attribute(node, "value", 0.0) if fill is None or not fill.size else fill.item(0))
