"""Several layers become one: parallel branches that are added up, or two in a row.

Conv3x3(x) + Conv1x1(x) + BatchNorm(x)        becomes        Conv3x3(x)
Conv1x1(Conv3x3(x))                           becomes        Conv3x3(x)
"""

from collections import defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.combine import total
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import BATCHNORM, attribute, op, required
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.ops.layers import spatial_sizes
from bnfold.graph.view import Parameters
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.base import Pass
from bnfold.rewrite.passes.merge.branches import Branch, Group, as_layer, branches_of, follow, groups_of, is_root
from bnfold.rewrite.policy.file_size import check_copy, would_grow
from bnfold.rewrite.policy.runtimes import border_cost


class MergeBranches(Pass):
    name = "merge-branches"
    op_types = tagged(Tag.SUM)
    action = "merged"

    def plan(self, node: ir.Node) -> Edit | None:
        if not is_root(self.model, node):
            return None
        branches = list(branches_of(self.model, node))
        by_source = defaultdict(list)
        for branch in branches:
            by_source[branch.source].append(branch)
        merged: dict[Branch, New] = {}
        obstacle, notes = None, []
        for source, parallel in by_source.items():
            if len(parallel) > 1 and any(branch.steps for branch in parallel):
                try:
                    for group in groups_of(self.model, source, parallel):
                        notes += self._notes_on_copies(group)
                        merged |= dict.fromkeys(group.members, self._as_one(source, group))
                except Blocked as blocked:
                    obstacle = blocked
        if not merged:
            if obstacle:
                raise obstacle
            return None
        layers = list(dict.fromkeys(merged.values()))
        hosts = [layer.like for layer in layers if layer.like]
        self.context.int8.note_merged(hosts)
        return Edit(
            replacements={node.outputs[0]: _summed(layers, [branch for branch in branches if branch not in merged])},
            counts={"layers_merged": len(merged) - len(layers)},
            destinations=hosts,
            notes=notes,
        )

    def _notes_on_copies(self, group: Group) -> list[str]:
        nodes = [node for branch in group.members for node in branch.nodes]
        weights = (required(node, 1) for node in nodes if has(node, Tag.LAYER))
        return [note for each in weights for note in check_copy(self.analysis, each, nodes)]

    def _as_one(self, source: ir.Value, group: Group) -> New:
        """The node that replaces some branches. It takes its type and its name from one of theirs, the host."""
        branches, layer = list(group.members), total(list(group.members.values()), group.window)
        is_affine = not any(branch.layers for branch in branches)
        hosts = [
            node
            for branch in branches
            for node in branch.nodes
            if op(node) in ([BATCHNORM] if is_affine else tagged(Tag.LAYER))
        ]
        if not hosts:  # pools are often several times as fast as a convolution
            raise Blocked("adds only pools and identities, which are faster than a layer", Cause.NO_GAIN)
        parameters: Parameters = self.model.held(layer)
        if is_affine:
            norm = self.model.norm(hosts[0])
            parameters = replace(norm, transform=along(norm.axis, np.ravel(layer.weights.read()), layer.bias))
        # A transposed or SAME-padded window can only be written by the node that has it.
        host = hosts[0] if is_affine else min(hosts, key=lambda node: self.model.layer(node).window.is_explicit)
        self.model.check_parameters(host, parameters)
        return New.copy(host, source, parameters)


class JoinLayers(Pass):
    """Two layers with only affine nodes between them become one, if that needs no more multiplications."""

    name = "join-layers"
    op_types = tagged(Tag.LAYER)
    action = "merged"

    def plan(self, node: ir.Node) -> Edit | None:
        before = follow(self.model, Branch(1, required(node), required(node)), most_layers=1)
        if not (firsts := [each for each in before.nodes if has(each, Tag.LAYER)]) or attribute(node, "transA"):
            return None
        (first,), start = firsts, before.nodes.index(firsts[0])
        parts = self.model.layer(first), self.model.layer(node)
        chain = Branch(1, node.outputs[0], required(first), steps=[*before.steps[start:], parts[1]])
        layer = as_layer(chain, parts[0].inputs, parts[0].axis)
        share = 1.0  # of the joined layer's positions at which the first one ran, as padding may add more
        if parts[1].window.is_padded:
            share = min(self.positions(required(node), layer.axis) / max(self.positions(chain.end, layer.axis), 1), 1)
        if layer.cost > share * parts[0].cost + parts[1].cost or any(
            would_grow(self.analysis, n) for n in (first, node)
        ):
            raise Blocked("would be larger when joined with the layer before it", Cause.NO_GAIN)
        if self._time(layer, first) > self._time(parts[0], first) + self._time(parts[1], node):
            raise Blocked("would be slower when joined with the layer before it", Cause.NO_GAIN)
        host = node if parts[0].window.is_explicit else first  # only that node has the attributes for its window
        self.model.check_parameters(host, layer := self.model.held(layer))
        joined = New.copy(host, chain.source, layer)
        return Edit(replacements={chain.end: joined}, counts={"layers_joined": 1}, destinations=[host])

    def _time(self, layer: Linear, place: ir.Node) -> float:
        """The estimated cost per output position, if the layer ran on the input of `place`."""
        sizes = spatial_sizes(self.analysis.shape(required(place)), len(layer.window.axes))
        return layer.cost * border_cost(layer, sizes)


def _summed(layers: list[New], others: list[Branch]) -> New | ir.Value:
    """A Sum stays a Sum, so that the graph gains no nodes."""
    had_sum = any(op(node) == "Sum" for branch in others for node in branch.end.consumers())

    def added(terms: list[New | ir.Value]) -> New | ir.Value:
        return New("Sum", terms) if had_sum and len(terms) > 2 else reduce(lambda a, b: New("Add", [a, b]), terms)

    positive = added([*layers, *(branch.end for branch in others if branch.sign > 0)])
    negative: list[New | ir.Value] = [branch.end for branch in others if branch.sign < 0]
    return New("Sub", [positive, added(negative)]) if negative else positive
