"""How far a transform may be moved before rounding starts to matter. `Precision` holds the limits of each type."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.graph.nodes import op, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView
from bnfold.rewrite.policy.statistics import expected_size, least_size
from bnfold.rewrite.propagate import Crossing, Propagation

Gains = dict[ir.Value, Array]  # how many times as large each tensor is as in the original

# Without a BatchNorm's statistics, this is a tensor's assumed magnitude, and the margin added to a shift.
_CAUTIOUS_SIZE = 0.25


class PrecisionBudget:
    """Remembers how far tensors have been scaled, as many small folds can add up to an overflow."""

    def __init__(self, model: ModelView) -> None:
        self._model, self._gains = model, Gains()

    def check(self, fold: Propagation, norm: Norm | None) -> Gains:
        """Raises Blocked if the removal of a node would lose digits. `norm` is that node, if it is a BatchNorm."""
        gains, node = Gains(), fold.value.producer()
        try:
            if not (fold.backward.is_identity or fold.forward.is_identity):  # the tensor between the two is new
                if fold.backward.shifts:
                    self._check_undo(fold.value, fold.backward, norm)
                self._model.precision(fold.value).check_gain(fold.backward.scale)
            for move in fold.history:
                if isinstance(move, Crossing):
                    node = move.node
                    self._check_crossing(move, fold.edit.parameters.get(node), norm, gains)
                    continue
                node = move.value.producer()
                if move.reader is not fold.removed:
                    self._model.precision(move.value).check_gain(self._scaled(gains, move.value, move.transform.scale))
                if (node := move.undone_by) is not None:
                    self._check_undo(move.value, move.transform, norm)
                    if move.transform.shifts and not (norm and norm.has_statistics):  # the tensor may be tiny
                        size = least_size(self._model, move.value)
                        self._model.precision(move.value).check_inverse(move.transform, size)
        except Blocked as blocked:
            raise fold.blame(node or fold.at, blocked) from None
        return gains

    def spend(self, gains: Gains) -> None:
        self._gains.update(gains)

    def _check_crossing(self, move: Crossing, absorbed: object, norm: Norm | None, gains: Gains) -> None:
        node, result = move.node, move.node.outputs[0]
        if isinstance(absorbed, Linear) and move.forward and any(each.shifts for each in move.arriving.values()):
            self._check_cancellation(result, absorbed, norm)
        if has(node, Tag.CAST):
            old, new = self._model.precision(required(node)), self._model.precision(result)
            if old is not new:  # the narrower type comes to hold numbers of a range that is not known
                min(old, new, key=lambda each: each.largest).check_inverse(move.arriving[0], 1.0)
        if (left := move.leaving.outputs.get(0)) is None or not left.scales:
            return
        if has(node, Tag.SUM) and any(each.scales for each in move.leaving.inputs.values()):
            self._model.precision(result).check_inverse(Affine(left.scale), 0.0)  # other terms are divided by it
        if has(node, Tag.SUM, Tag.SCALE) or op(node) == "ReduceSum":  # the result may be larger than any operand
            factor = 1 / np.where(left.scale == 0, 1, abs(left.scale))
            factor = np.minimum(factor, norm.input_sizes.max() / norm.output_size) if norm else factor
            self._model.precision(result).check_range(self._scaled(gains, result, factor))

    def _scaled(self, gains: Gains, value: ir.Value, factor: Array) -> Array:
        """Add a factor to `gains`. Returns the tensor's whole gain, with that of earlier folds."""
        known = Affine(gains.get(value, self._gains.get(value, 1.0)))
        has_lost_channels = not known.fits(self._model.analysis.shape(value))
        gains[value] = (known.scale.max() if has_lost_channels else known.scale) * factor
        return gains[value]

    def _check_undo(self, value: ir.Value, transform: Affine, norm: Norm | None) -> None:
        """A reader that undoes a transform must get the tensor back with most of its digits."""
        precision = self._model.precision(value)
        if norm is None:
            cautious = Affine(transform.scale, abs(transform.shift) + _CAUTIOUS_SIZE)
            return precision.check_inverse(cautious, _CAUTIOUS_SIZE)
        # The transform may have been sliced and reshaped, so its channels are matched to their sizes at the BatchNorm.
        scale, shift = norm.transform.channels(norm.axis, norm.mean.size)
        is_sound = (abs(shift) <= precision.offset * abs(scale) * norm.input_sizes).all()
        precision.check_inverse(transform, np.inf if is_sound else norm.input_sizes.min())

    def _check_cancellation(self, result: ir.Value, layer: Linear, norm: Norm | None) -> None:
        """A layer that absorbs a shift now adds up large terms that cancel, where it used to see small ones."""
        size, precision = expected_size(self._model, result), self._model.precision(result)
        if norm:
            precision.check_cancellation(abs(layer.in_shift).max() / norm.output_size)
        if size or not norm:
            precision.check_cancellation(layer.cancelled(precision.cancellation * (size or 1)) / (size or 1))
