"""How far one map may be moved before rounding starts to matter."""

import numpy as np

from bnfold.algebra.affine import Affine
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import Precision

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


def check_cancellation(norm: Norm | None, old: Linear, new: Linear, precision: Precision) -> None:
    """A layer that takes in a shift adds up large terms that cancel, where it used to see small ones."""
    if norm is None:
        precision.check_cancellation(abs(new.bias - old.bias).max())
    else:
        precision.check_cancellation(abs(norm.map.shift).max() / norm.output_size)
