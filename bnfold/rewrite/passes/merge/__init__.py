"""Turns a sum of linear branches of one tensor into one layer."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.combine import total
from bnfold.algebra.linear import Weights
from bnfold.graph.nodes import BATCHNORM, SUMS, op, required
from bnfold.graph.ops.layers import LAYERS
from bnfold.graph.view import Parameters
from bnfold.rewrite.edit import Edit, New, Pass
from bnfold.rewrite.growth import notes_on_copies
from bnfold.rewrite.passes.merge.branches import Branch, branches_of, is_root
from bnfold.rewrite.passes.merge.grouping import Group, groups_of


class Merged(Weights):
    """The weights of a layer that was several branches."""


class MergeBranches(Pass):
    name = "merging at"
    op_types = SUMS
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
        return Edit(
            replacements={node.outputs[0]: _summed(layers, [branch for branch in branches if branch not in merged])},
            counts={"layers_merged": len(merged) - len(layers)},
            destinations=[layer.like for layer in layers if layer.like],
            notes=notes,
        )

    def _notes_on_copies(self, group: Group) -> list[str]:
        nodes = [node for branch in group.members for node in branch.nodes]
        weights = (required(node, 1) for node in nodes if op(node) in LAYERS)
        return [note for each in weights for note in notes_on_copies(self.analysis, each, nodes)]

    def _as_one(self, source: ir.Value, group: Group) -> New:
        """The node that replaces some branches, which is like one of their own."""
        branches, layer = list(group.members), total(list(group.members.values()), group.window)
        is_map = not any(branch.layers for branch in branches)
        hosts = [
            node for branch in branches for node in branch.nodes if op(node) in ([BATCHNORM] if is_map else LAYERS)
        ]
        if not hosts:  # pools are often several times as fast as a convolution
            raise Blocked("adds only pools and identities, which are faster than a layer", Cause.NO_GAIN)
        parameters: Parameters = replace(
            layer, weights=Merged(self.model.held(layer).weights.read, layer.weights.shape)
        )
        if is_map:
            norm = self.model.norm(hosts[0])
            parameters = replace(norm, map=along(norm.axis, np.ravel(layer.weights.read()), layer.bias))
        # A transposed or SAME-padded window can only be written by the node that has it.
        host = hosts[0] if is_map else min(hosts, key=lambda node: self.model.layer(node).window.is_explicit)
        self.model.check_parameters(host, parameters)
        return New.copy(host, source, parameters)


def _summed(layers: list[New], others: list[Branch]) -> New | ir.Value:
    """A Sum stays a Sum, so that the graph gains no nodes."""
    had_sum = any(op(node) == "Sum" for branch in others for node in branch.end.consumers())

    def added(terms: list[New | ir.Value]) -> New | ir.Value:
        return New("Sum", terms) if had_sum and len(terms) > 2 else reduce(lambda a, b: New("Add", [a, b]), terms)

    positive = added([*layers, *(branch.end for branch in others if branch.sign > 0)])
    negative: list[New | ir.Value] = [branch.end for branch in others if branch.sign < 0]
    return New("Sub", [positive, added(negative)]) if negative else positive
