"""A 1x1 layer mixes channels, and an average pool or a Resize mixes positions. So it can move to the smaller side.

Conv1x1 ─> AveragePool        becomes        AveragePool ─> Conv1x1
Resize ─> Conv1x1             becomes        Conv1x1 ─> Resize
"""

from dataclasses import replace
from functools import reduce
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.channels import narrowed
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import attribute, op, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.base import Pass
from bnfold.rewrite.passes.merge.branches import Branch, as_layer, follow
from bnfold.rewrite.passes.target_shapes import place_in_target, target_of, with_size
from bnfold.rewrite.policy.file_size import would_grow
from bnfold.rewrite.policy.runtimes import ADD_COST, RESAMPLING_COST
from bnfold.rewrite.propagate import across, passes_shift


class _Reordering(Pass):
    def _saving(self, sampler: ir.Node, layer: Linear, is_layer_first: bool) -> float:
        """The multiplications saved if a layer and a pool or Resize change places. Raises Blocked if they cannot."""
        if not layer.window.is_pointwise or layer.window.is_padded:
            raise Blocked("mixes positions too")
        source, result = required(sampler), sampler.outputs[0]
        channels = layer.outputs if is_layer_first else layer.inputs
        moved = across(self.model, sampler, {0: along(layer.axis, np.arange(channels) + 1.0)})[0]
        ranks = {len(self.analysis.shape(value) or ()) for value in (source, result)}
        if moved.sizes.keys() - {layer.axis} or (len(ranks) > 1 and (layer.window.axes or min(ranks) < 2)):
            raise Blocked("moves the channels to another axis")
        if layer.bias.any() and not passes_shift(self.model, sampler, layer.axis, channels):
            raise Blocked("averages its padding in, so a bias would be wrong at the border")
        before, after = (self.positions(value, layer.axis) for value in (source, result))
        sampling = RESAMPLING_COST[sampler.op_type] * max(before, after) * (layer.inputs - layer.outputs)
        saving = layer.cost * (after - before) + sampling
        is_smaller = after < before if is_layer_first else before < after
        return (-saving if is_layer_first else saving) if is_smaller else 0

    def _sampled(self, sampler: ir.Node, source: Operand, axis: int, channels: int) -> New:
        """A copy of the pool or Resize that reads `source`, with another channel count."""
        inputs: list[Operand] = [source, *sampler.inputs[1:]]
        place = place_in_target(sampler, axis, len(self.analysis.shape(sampler.outputs[0]) or ()))
        if (target := target_of(self.analysis, sampler)) and place is not None:
            inputs[target[0]] = with_size(self.analysis, target[1], place, channels)
        return New(sampler.op_type, inputs, like=sampler)


class PoolFirst(_Reordering):
    name = "pool-first"
    op_types = RESAMPLING_COST.keys()

    def plan(self, node: ir.Node) -> Edit | None:
        before = follow(self.model, Branch(1, required(node), required(node)), most_layers=1)
        if not (hosts := [each for each in before.nodes if op(each) in ("Conv", "MatMul")]):
            return None
        own, start = self.model.layer(hosts[0]), before.nodes.index(hosts[0])
        layer = as_layer(replace(before, steps=before.steps[start:]), own.inputs, own.axis)
        if self._saving(node, layer, is_layer_first=True) <= 0 or would_grow(self.analysis, hosts[0]):
            return None
        self.model.check_parameters(hosts[0], layer)
        moved = New.copy(hosts[0], self._sampled(node, required(hosts[0]), layer.axis, layer.inputs), layer)
        return Edit(replacements={node.outputs[0]: moved}, counts={"layers_reordered": 1}, destinations=hosts)


class ResizeLast(_Reordering):
    """Where a layer reads a Concat, each upsampled input gets its slice of the weights, and the results are added."""

    name = "resize-last"
    op_types = frozenset({"Conv", "MatMul"})

    def plan(self, node: ir.Node) -> Edit | None:
        if sole_reader(required(node)) is None or (source := required(node).producer()) is None:
            return None
        if not has(source, Tag.RESIZE) and op(source) != "Concat":
            return None
        layer = self.model.layer(node)
        parts = (
            self._parts(source, layer) if op(source) == "Concat" else [(source.outputs[0], np.ones(layer.inputs, bool))]
        )
        unbiased = replace(layer, bias=np.zeros(layer.outputs))
        enlarged, rest = [], []
        for value, inputs in parts:
            resize = value.producer()
            if (
                resize is not None
                and has(resize, Tag.RESIZE)
                and sole_reader(value)
                and self._pays(resize, _share(layer, inputs), len(parts) > 1)
            ):
                enlarged.append((resize, inputs))
            else:
                rest.append((value, inputs))
        if not enlarged or would_grow(self.analysis, node):
            return None
        terms: list[New] = []
        for resize, inputs in enlarged:
            share = _share(unbiased if rest or terms else layer, inputs)
            terms.append(self._sampled(resize, New.copy(node, required(resize), share), layer.axis, layer.outputs))
        if rest:
            values, marks = zip(*rest, strict=True)
            joined = New("Concat", values, like=source) if len(values) > 1 else values[0]
            terms.append(New.copy(node, joined, _share(layer, np.any(marks, axis=0))))
        total = reduce(lambda a, b: New("Add", [a, b]), terms)
        return Edit(replacements={node.outputs[0]: total}, counts={"layers_reordered": len(enlarged)})

    def _parts(self, concat: ir.Node, layer: Linear) -> list[tuple[ir.Value, Array]]:
        """Each input of a Concat, and which of the layer's inputs it is."""
        self.model.check_editable(concat)
        rank, bounds = len(self.analysis.shape(concat.outputs[0]) or ()), self.analysis.concat_bounds(concat)
        if (
            layer.groups > 1
            or not bounds
            or bounds[-1] != layer.inputs
            or attribute(concat, "axis") not in (layer.axis, layer.axis + rank)
        ):
            raise Blocked("does not read whole parts of a Concat")
        channels = np.arange(layer.inputs)
        return [
            (required(concat, i), (start <= channels) & (channels < end))
            for i, (start, end) in enumerate(pairwise(bounds))
            if start < end
        ]

    def _pays(self, resize: ir.Node, share: Linear, is_summed: bool) -> bool:
        adding = is_summed * ADD_COST * (share.outputs - share.inputs) * self.positions(resize.outputs[0], share.axis)
        return self._saving(resize, share, is_layer_first=False) > max(adding, 0)


def _share(layer: Linear, inputs: Array) -> Linear:
    return narrowed(layer, np.ones(layer.outputs, bool), inputs)
