"""The settings of Pad, Slice and Transpose, in whichever form an opset gives them."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import attribute, operand, required
from bnfold.graph.ops.slices import Cut, cuts


class Padding(NamedTuple):
    before: tuple[int, ...]
    after: tuple[int, ...]
    fill: float | None  # None where the border repeats the tensor's own numbers


def padding_of(analysis: Analysis, node: ir.Node) -> Padding:
    rank = len(analysis.shape(required(node)) or ())
    if not rank or not all(analysis.is_constant(value) for value in node.inputs[1:] if value):
        raise Blocked("has settings that are computed at run time", Cause.DYNAMIC)
    pads, fill, axes = (analysis.constant(operand(node, index)) for index in (1, 2, 3))
    axes, pads = np.arange(rank) if axes is None else np.ravel(axes), np.ravel(attribute(node, "pads", pads))
    if len(pads) != 2 * len(axes) or not all(-rank <= axis < rank for axis in axes.tolist()) or pads.dtype.kind != "i":
        raise Blocked("has pads that do not suit its input", Cause.UNKNOWN)
    amounts = np.zeros((2, rank), int)
    amounts[:, axes.astype(int)] = pads.reshape(2, len(axes))
    before, after = map(tuple, amounts.tolist())
    if attribute(node, "mode", "constant") != "constant":
        return Padding(before, after, None)
    return Padding(before, after, attribute(node, "value", 0.0) if fill is None or not fill.size else fill.item(0))


def cuts_of(analysis: Analysis, node: ir.Node) -> dict[int, Cut]:
    """What a Slice takes, by axis, counted from the front."""
    rank = len(analysis.shape(required(node)) or ())
    if not rank or not all(analysis.is_constant(value) for value in node.inputs[1:] if value):
        raise Blocked("has settings that are computed at run time", Cause.DYNAMIC)
    found = cuts(node, [analysis.constant(operand(node, index)) for index in range(1, 5)])
    return {axis % rank: cut for axis, cut in found.items()}


def sliced_axes(analysis: Analysis, node: ir.Node) -> set[int]:
    """The axes of a Slice, counted from the end. They are often constant where its bounds are not."""
    rank, axes = len(analysis.shape(required(node)) or ()), analysis.constant(operand(node, 3))
    return {axis % rank - rank for axis in (cuts_of(analysis, node) if axes is None else axes.ravel().tolist())}


def order_of(node: ir.Node, rank: int) -> list[int]:
    """A Transpose's permutation."""
    return list(attribute(node, "perm") or range(rank)[::-1])
