"""How far a map may be moved before rounding starts to matter."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import Precision
from bnfold.graph.view import ModelView
from bnfold.rewrite.passes.fold_maps.levels import expected_size

# With no statistics to go by, a tensor is taken to be this small, and a Mul to be followed by an Add this large.
_CAUTIOUS_SIZE = 0.25


def check_undo(norm: Norm | None, step: Affine, precision: Precision) -> None:
    """Make sure that a tensor can be had back once `step`, a part of the BatchNorm's map, has been applied to it."""
    if norm is None:
        return precision.check_inverse(Affine(step.scale, abs(step.shift) + _CAUTIOUS_SIZE), _CAUTIOUS_SIZE)
    # `step` may have been sliced and reshaped, so its channels can only be matched to their sizes at the BatchNorm.
    scale, shift = norm.map.channels(norm.axis, norm.mean.size)
    is_sound = (abs(shift) <= precision.offset * abs(scale) * norm.input_sizes).all()
    precision.check_inverse(step, np.inf if is_sound else norm.input_sizes.min())


def check_cancellation(model: ModelView, norm: Norm | None, node: ir.Node, layer: Linear) -> None:
    """A layer that takes in shifts adds up large terms that cancel, where it used to see small ones."""
    size, precision = expected_size(model, node.outputs[0]), model.precision(node.outputs[0])
    if norm:
        precision.check_cancellation(abs(layer.in_shift).max() / norm.output_size)
    if size or not norm:
        precision.check_cancellation(layer.cancelled().max() / (size or 1))


def gain_without(norm: Norm | None, step: Affine) -> Array:
    """How many times as large a tensor becomes if it leaves `step` to its readers."""
    gain = 1 / np.where(step.scale == 0, 1, abs(step.scale))
    return np.minimum(gain, norm.input_sizes.max() / norm.output_size) if norm else gain
