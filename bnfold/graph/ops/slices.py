"""The Slice operator, in the forms that its versions take."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, fixed, unknown
from bnfold.graph.nodes import attribute

Positions = TypeVar("Positions", range, Array)

_FAR = 2**31 - 1  # exporters write this or more for "to the end"


class Cut(NamedTuple):
    """What a Slice takes along one axis. Each number may be a dynamic dimension."""

    start: Dim
    end: Dim
    step: Dim

    def of(self, positions: Positions) -> Positions:
        """Going down, a start before the front is the front, where Python would take nothing."""
        start, end, step = fixed(self) or (0, 0, 1)
        return positions[max(start, -len(positions)) : end : step]

    def length(self, whole: Dim) -> Dim:
        is_far = isinstance(self.end, int) and self.end >= _FAR
        if (self.start, self.step) == (0, 1) and (is_far or self.end == whole):
            return whole
        # Going down to a far end, onnx takes nothing, while onnxruntime goes to the front.
        if not isinstance(whole, int) or not (numbers := fixed(self)) or (is_far and numbers[2] < 0):
            return unknown()
        return len(self.of(range(whole)))


def cuts(node: ir.Node, bounds: Sequence[Array | None]) -> dict[int, Cut]:
    """`bounds` holds the four inputs after the first."""
    given = bounds if len(node.inputs) > 1 else [attribute(node, name) for name in ("starts", "ends", "axes", "steps")]
    starts, ends, axes, steps = (np.ravel([] if bound is None else bound).tolist() for bound in given)
    return dict(zip(axes or range(len(starts)), map(Cut, starts, ends, steps or [1] * len(starts)), strict=True))
