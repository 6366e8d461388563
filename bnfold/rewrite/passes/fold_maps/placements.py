"""Ways to write a map as a part that goes backward, followed by a part that goes forward."""

from collections.abc import Iterator

import numpy as np

from bnfold.algebra.affine import IDENTITY, Affine

Placement = tuple[Affine, Affine]


def placements(step: Affine) -> Iterator[Placement]:
    yield step, IDENTITY
    yield IDENTITY, step
    scale, shift = step.scale, step.shift
    if step.scales and step.shifts:
        yield Affine(shift=shift / scale), Affine(scale)
        yield Affine(scale), Affine(shift=shift)
    if (scale < 0).any():  # a Relu or a MaxPool on one side passes only the magnitude
        sign = np.where(scale < 0, -1.0, 1.0)
        yield Affine(sign, shift / abs(scale)), Affine(abs(scale))
        yield Affine(abs(scale)), Affine(sign, shift)


def equalizing(step: Affine) -> Iterator[Placement]:
    """Half of the scale each way, so that the ranges of neither side's channels spread far."""
    half = Affine(np.sqrt(np.where(step.scale == 0, 1, abs(step.scale))))
    rest = step.undoing(half)
    yield half, rest
    yield Affine(half.scale, step.shift / rest.scale), Affine(rest.scale)
