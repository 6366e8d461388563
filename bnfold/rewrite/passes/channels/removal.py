"""Removes channels that are constant, or that nothing reads.

Conv 64 to 128 ─> Relu ─> Conv 128 to 64        becomes        Conv 64 to 64 ─> Relu ─> Conv 64 to 64
"""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.channels import (
    has_faint_channels,
    is_faint,
    narrowed,
    needs_of,
    output_range,
    spreading,
    without_constants,
)
from bnfold.algebra.graphs import components
from bnfold.graph.nodes import BATCHNORM, attribute, op, readers, required
from bnfold.graph.operators import Tag, has, tagged
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.base import Context, Pass
from bnfold.rewrite.passes.channels.region import PINNED, Region
from bnfold.rewrite.passes.channels.tracing import follow_channels, tensors_around
from bnfold.rewrite.policy import runtimes
from bnfold.rewrite.policy.file_size import would_grow
from bnfold.rewrite.policy.runtimes import Width, rounded_up


class RemoveChannels(Pass):
    name = "dead-channels"
    op_types = tagged(Tag.LAYER) | {BATCHNORM, "Mul", "Slice", "Split"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tried: set[Hashable] = set()

    @cached_property
    def _seen(self) -> set[tuple[ir.Value, bool]]:
        return set()

    def plan(self, node: ir.Node) -> Edit | None:
        for start in self._suspects(node):
            for whole_groups in (False, True) if attribute(node, "group", 1) > 1 else (False,):
                if (start, whole_groups) not in self._seen:
                    tensors = tensors_around(self.model, start, whole_groups)
                    self._seen.update((value, whole_groups) for value in tensors)
                    if edit := self._narrowing(tensors, whole_groups):
                        return edit
        return None

    def _narrowing(self, tensors: set[ir.Value], whole_groups: bool) -> Edit | None:
        """A later sweep tries a region again only if it has changed. New weights are new inputs, so they count."""
        nodes = {node for value in tensors for node in (value.producer(), *value.consumers()) if node is not None}
        if (state := (whole_groups, frozenset((node, *node.inputs) for node in nodes))) in self._tried:
            return None
        self._tried.add(state)
        return _narrowing(follow_channels(self.model, tensors, nodes, whole_groups))

    def _suspects(self, node: ir.Node) -> list[ir.Value]:
        """The tensors around a node that may have dead channels. Most models have none, so this must be quick."""
        if has(node, Tag.LAYER):
            layer = self.model.layer(node)
            is_suspect = max(layer.inputs, layer.outputs) > runtimes.CHANNEL_BLOCK and has_faint_channels(layer)
            return [required(node), node.outputs[0]] if is_suspect else []
        if op(node) in ("Slice", "Split"):
            is_suspect = not all(map(readers, node.outputs)) or (
                op(node) == "Slice" and len(readers(required(node))) == 1
            )
            return [required(node)] if is_suspect else []
        scale = np.abs(found.transform.scale) if (found := self.model.affine_of(node)) else np.ones(1)
        return [node.outputs[0]] if scale.size > runtimes.CHANNEL_BLOCK and is_faint(scale) else []


class SkipConstantFilters(Pass):
    """Where constant channels must stay, as in a residual sum: computes only the rest, and a 1x1 Conv restores all."""

    name = "constant-filters"
    op_types = frozenset({"Conv"})

    def plan(self, node: ir.Node) -> Edit | None:
        layer, result = self.model.layer(node), node.outputs[0]
        if layer.groups > 1 or not has_faint_channels(layer) or would_grow(self.analysis, node):
            return None
        precision = self.model.precision(result)
        varying = ~output_range(layer, precision).is_constant(precision)
        outputs = rounded_up(varying, [Width(np.arange(layer.outputs))], np.zeros(layer.outputs))
        if outputs.all() or not runtimes.spreading_pays(layer, int(outputs.sum()), self.positions(result, layer.axis)):
            return None
        first = New.copy(node, required(node), narrowed(layer, outputs, np.ones(layer.inputs, bool)))
        second = New("Conv", [first], parameters=spreading(layer, outputs))
        return Edit(replacements={result: second}, counts={"channels_removed": int((~outputs).sum())})


class _Reading(NamedTuple):
    """How one layer reads its input channels."""

    needed: Array
    constants: Array  # the constant parts that it must compensate for if their channels are pruned
    carriers: Array  # in a padded layer, the values of the constant channels, which can absorb pruned ones


def _reading(region: Region, node: ir.Node) -> _Reading:
    layer, x, precision = region.layers[node], region.tensors[required(node)], region.model.precision(node.outputs[0])
    needs, center = needs_of(layer, x.range, precision), x.range.center
    if not layer.window.is_padded:
        return _Reading(needs.variation, center * needs.constant, np.zeros(layer.inputs))
    is_constant = x.range.is_constant(precision)
    return _Reading(needs.variation | (needs.constant & ~is_constant), center * needs.constant, center * is_constant)


def _choose(region: Region, readings: dict[ir.Node, _Reading]) -> Array:
    """For each of the region's channels, whether it stays."""
    ties = np.concatenate([np.zeros((2, 0), int), *map(np.stack, region.ties)], axis=1)
    leaders = components(region.count, *ties)  # tied channels stay or go with their leader
    needed, preference = np.arange(region.count) == PINNED, np.zeros(region.count)
    inputs = {node: leaders[region.tensors[required(node)].numbers] for node in readings}
    for node, reading in readings.items():
        needed[inputs[node][reading.needed]] = True
        np.maximum.at(preference, inputs[node], np.abs(reading.carriers))
    for node, reading in readings.items():
        layer = region.layers[node]
        if layer.window.is_padded:  # in each group, the largest constant stands in for the rest
            own, constants, carriers = (
                each.reshape(layer.groups, -1) for each in (inputs[node], reading.constants, reading.carriers)
            )
            groups = np.flatnonzero((constants * ~needed[own]).any(axis=1))
            needed[own[groups, np.abs(carriers[groups]).argmax(axis=1)]] = True
    widths = [Width(leaders[width.channels], width.groups) for width in region.widths]
    return np.asarray(rounded_up(needed, widths, preference)[leaders])


def _narrowing(region: Region) -> Edit | None:
    if not all(np.isfinite(layer.weights.peaks).all() for layer in region.layers.values()):
        return None
    readings = {node: _reading(region, node) for node in region.readers}
    if (kept := _choose(region, readings)).all():
        return None
    marks = {value: own for value, channels in region.tensors.items() if not (own := kept[channels.numbers]).all()}
    counted = (entry.value for entry, channels in region.sizes.items() if not kept[channels.numbers].all())
    edit = Edit(changed=dict.fromkeys([*marks, *counted]), counts={"channels_removed": int((~kept).sum())})
    for node, layer in region.layers.items():
        outputs = marks.get(node.outputs[0], np.ones(layer.outputs, bool))
        inputs = marks.get(required(node), np.ones(layer.inputs, bool))
        if node in readings and not inputs.all():
            layer = without_constants(layer, readings[node].constants * ~inputs, readings[node].carriers * inputs)
        if not (outputs.all() and inputs.all()):
            edit.parameters[node] = region.model.held(narrowed(layer, outputs, inputs))
            region.model.check_parameters(node, edit.parameters[node])
    for narrow in region.narrowings:
        narrow(kept, edit)
    return edit
