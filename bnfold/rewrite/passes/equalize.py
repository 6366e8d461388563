"""Cross-layer equalization: a positive scale passes a Relu, so layers can share each channel's range, exactly.

Conv ─> Relu ─> Conv        becomes        Conv * s ─> Relu ─> Conv / s
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.equalization import equalizing_scale, input_peaks, output_peaks, value_ranges
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.graph.nodes import BATCHNORM, attribute, op, required, sole_reader
from bnfold.graph.operators import Tag, has, tagged
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.base import Context, Pass
from bnfold.rewrite.policy.file_size import would_grow
from bnfold.rewrite.propagate import rescale

_FIRST_LABEL = 2  # a scale of 1 marks a channel that came from elsewhere


class _Unit(NamedTuple):
    """A layer together with its own BatchNorm, if it has one, as the two will be once they are folded."""

    layer: Linear
    norm: Norm | None
    result: ir.Value


class _Equalize(Pass):
    name = "equalize"

    def can_rescale(self, layer: ir.Node) -> bool:
        is_half = self.model.precision(layer.outputs[0]).dtype == np.float16  # it has little range to spare
        return not (is_half or attribute(layer, "transA") or would_grow(self.analysis, layer))


class EqualizeMerged(_Equalize):
    """Merging branches piles them up in a few large weights, which a neighboring layer can share."""

    op_types = frozenset({"Relu", "LeakyRelu"})

    def plan(self, node: ir.Node) -> Edit | None:
        source = required(node)
        early, late = source.producer(), sole_reader(node.outputs[0])
        if early is None or late is None or not sole_reader(source):
            return None
        if not (
            has(early, Tag.LAYER) and has(late, Tag.LAYER) and any(map(self.context.int8.is_merged, (early, late)))
        ):
            return None
        first, second = self.model.layer(early), self.model.layer(late)
        is_plain, is_done = (first.axis, first.outputs) == (second.axis, second.inputs), second.in_scale.size > 1
        if not is_plain or is_done or not (self.can_rescale(early) and self.can_rescale(late)):
            return None
        scale = along(first.axis, equalizing_scale(output_peaks(first), input_peaks(second)))
        return rescale(self.model, source, scale) if scale.sizes else None


class EqualizeAll(_Equalize):
    """`--equalize`: the channels of every layer, as far as a scale on them ends in other layers.

    Channels that meet in an Add must share their scale. So all the layers that make or read them have a say.
    """

    op_types = tagged(Tag.LAYER)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._done: set[ir.Node] = set()

    def plan(self, node: ir.Node) -> Edit | None:
        if node in self._done:
            return None
        self._done.add(node)
        unit = self._unit(node)
        count, axis = unit.layer.outputs, unit.layer.axis
        # A different scale for each channel shows which layers it reaches, and at which of their channels.
        traced = rescale(self.model, unit.result, along(axis, np.arange(count) + _FIRST_LABEL))
        if traced.inputs:  # it has ended in a constant, whose range would count too
            return None
        making, reading, ranges = np.zeros((3, count))
        for reached, new in traced.parameters.items():
            if isinstance(new, Norm):
                old = self.model.norm(reached)
                owner = required(reached).producer()
                if owner is None or not has(owner, Tag.LAYER) or not sole_reader(required(reached)):
                    return None  # this BatchNorm sets the ranges anew, wherever it is folded
                labels = np.ravel(new.transform.scale / old.transform.scale)
            else:
                owner, layer = reached, self.model.layer(reached)
                labels = new.out_scale / layer.out_scale
                _gather(reading, layer.in_scale / new.in_scale, input_peaks(self._unit(owner).layer))
            if not self.can_rescale(owner):
                return None
            if (labels > 1).any():
                self._done.add(owner)
                maker = self._unit(owner)
                _gather(making, labels, output_peaks(maker.layer))
                if maker.norm and maker.norm.has_statistics:
                    is_rectified = op(sole_reader(maker.result)) == "Relu"
                    _gather(ranges, labels, value_ranges(maker.norm.output_statistics, is_rectified))
        scale = along(axis, equalizing_scale(making, reading, ranges if ranges.any() else None))
        return rescale(self.model, unit.result, scale) if scale.sizes else None

    def _unit(self, node: ir.Node) -> _Unit:
        layer, reader = self.model.layer(node), sole_reader(node.outputs[0])
        with suppress(Blocked):
            if reader is not None and op(reader) == BATCHNORM:
                norm = self.model.norm(reader)
                return _Unit(layer.after(norm.transform), norm, reader.outputs[0])
        return _Unit(layer, None, node.outputs[0])


def _gather(largest: Array, labels: Array, peaks: Array) -> None:
    """Raise each labeled channel's entry to its peak. Each layer's peaks count as a share of its own largest."""
    labels, shares = np.broadcast_arrays(labels, peaks / (peaks.max() or 1))
    channels = np.rint(np.nan_to_num(labels)).astype(np.intp) - _FIRST_LABEL
    is_labeled = (channels >= 0) & (channels < largest.size)
    np.maximum.at(largest, channels[is_labeled], shares[is_labeled])
