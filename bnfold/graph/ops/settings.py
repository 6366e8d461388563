"""The settings of Pad, Slice, Transpose and Resize, in whichever form an opset gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import Dim, fixed, unknown
from bnfold.graph.nodes import attribute, op, operand, required

if TYPE_CHECKING:
    from bnfold.graph.analysis import Analysis

Positions = TypeVar("Positions", range, Array)

_FAR = 2**31 - 1  # exporters write this or more for "to the end"


class Padding(NamedTuple):
    before: tuple[int, ...]
    after: tuple[int, ...]
    fill: float | None  # None in the modes edge, reflect and wrap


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


class Cut(NamedTuple):
    """What a Slice takes along one axis. Each number may be a dynamic dimension."""

    start: Dim
    end: Dim
    step: Dim

    def of(self, positions: Positions) -> Positions:
        """With a negative step, ONNX clamps a start below -length to index 0, where Python would take nothing."""
        start, end, step = fixed(self) or (0, 0, 1)
        return positions[max(start, -len(positions)) : end : step]

    def length(self, whole: Dim) -> Dim:
        is_far = isinstance(self.end, int) and self.end >= _FAR
        if (self.start, self.step) == (0, 1) and (is_far or self.end == whole):
            return whole
        # With a negative step and an end of INT_MAX, onnx takes nothing, while onnxruntime goes down to index 0.
        if not isinstance(whole, int) or not (numbers := fixed(self)) or (is_far and numbers[2] < 0):
            return unknown()
        return len(self.of(range(whole)))


def cuts(node: ir.Node, bounds: Sequence[Array | None]) -> dict[int, Cut]:
    """`bounds` holds the four inputs after the first."""
    given = bounds if len(node.inputs) > 1 else [attribute(node, name) for name in ("starts", "ends", "axes", "steps")]
    starts, ends, axes, steps = (np.ravel([] if bound is None else bound).tolist() for bound in given)
    return dict(zip(axes or range(len(starts)), map(Cut, starts, ends, steps or [1] * len(starts)), strict=True))


def cuts_of(analysis: Analysis, node: ir.Node) -> dict[int, Cut]:
    """What a Slice takes, by axis, counted from the front."""
    rank = len(analysis.shape(required(node)) or ())
    if not rank or not all(analysis.is_constant(value) for value in node.inputs[1:] if value):
        raise Blocked("has settings that are computed at run time", Cause.DYNAMIC)
    found = cuts(node, [analysis.constant(operand(node, index)) for index in range(1, 5)])
    return {axis % rank: cut for axis, cut in found.items()}


def sliced_axes(analysis: Analysis, node: ir.Node) -> set[int]:
    """The axes of a Slice or a Split, counted from the end. They are often constant where the bounds are not."""
    rank, axes = len(analysis.shape(required(node)) or ()), analysis.constant(operand(node, 3))
    if node.op_type == "Split":
        axes = np.array(attribute(node, "axis", 0))
    return {axis % rank - rank for axis in (cuts_of(analysis, node) if axes is None else axes.ravel().tolist())}


def order_of(node: ir.Node, rank: int) -> list[int]:
    """A Transpose's permutation."""
    return list(attribute(node, "perm") or range(rank)[::-1])


def scales_index(node: ir.Node) -> int:
    return 1 if len(node.inputs) == 2 else 2


def scales_of(analysis: Analysis, node: ir.Node, count: int) -> list[float | None]:
    """The `count` scales of a node, with None for those that are computed at run time.

    Exporters join constant ones for the batch and the channels to computed ones for the rest.
    """
    given = operand(node, scales_index(node))
    if given is None:
        return list(attribute(node, "scales", [None] * count))
    concat = given.producer()
    scales: list[float | None] = []
    for part in filter(None, concat.inputs) if concat is not None and op(concat) == "Concat" else [given]:
        if (numbers := analysis.constant(part)) is not None:
            scales += np.ravel(numbers).tolist()
        elif shape := fixed(analysis.shape(part)):
            scales += [None] * shape[0]
        else:
            return [*scales, *[None] * max(count - len(scales), 1)]
    return scales


def resampled_axes(analysis: Analysis, node: ir.Node) -> list[int]:
    """The axes along which a Resize may interpolate, given an input of known rank.

    An axis that keeps its length can be among them, since a scale of 1.1 turns 4 samples into 4 others.
    """
    old, new = analysis.shape(required(node)) or (), analysis.shape(node.outputs[0])
    axes = [axis % len(old) for axis in attribute(node, "axes") or range(len(old))]
    sizes = operand(node, 3)
    if sizes is None or analysis.shape(sizes) == (0,):
        return [axis for axis, scale in zip(axes, scales_of(analysis, node, len(axes)), strict=False) if scale != 1]
    if new is None or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return axes
    return [axis for axis in axes if old[axis] != new[axis]]


def crops(node: ir.Node) -> bool:
    return bool(attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize")


def is_shifted(node: ir.Node) -> bool:
    """Whether a Resize shifts the coordinates even at a scale of 1."""
    return crops(node) or attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
