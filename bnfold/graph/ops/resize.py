"""The Resize and Upsample operators, in the forms that their versions take."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.graph.nodes import attribute, operand


def scales_index(node: ir.Node) -> int:
    return 1 if len(node.inputs) == 2 else 2


def scales_of(node: ir.Node, constant: Callable[[ir.Value | None], Array | None]) -> dict[int, float]:
    """By axis, if the node has constant scales."""
    given = attribute(node, "scales", constant(operand(node, scales_index(node))))
    scales = np.ravel([] if given is None else given).tolist()
    return dict(zip(attribute(node, "axes") or range(len(scales)), scales, strict=False))


def crops(node: ir.Node) -> bool:
    return bool(attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize")


def is_shifted(node: ir.Node) -> bool:
    """Whether samples move even at a scale of 1."""
    return crops(node) or attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
