"""The Resize and Upsample operators, in the forms that their versions take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from bnfold.algebra.dims import fixed
from bnfold.graph.nodes import attribute, op, operand, required

if TYPE_CHECKING:
    from bnfold.graph.analysis import Analysis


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
    """The axes along which samples may move, given an input of known rank.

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
    """Whether samples move even at a scale of 1."""
    return crops(node) or attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
