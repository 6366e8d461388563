"""Turns a sum of linear branches of one tensor into one layer."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.dims import Shape
from bnfold.algebra.linear import Linear, Weights, total
from bnfold.algebra.window import Window
from bnfold.graph.network import Network, Unit
from bnfold.graph.nodes import BATCHNORM, op
from bnfold.graph.ops.layers import LAYERS, spatial_sizes
from bnfold.rewrite.branches import Branch, as_layer, branches_of


@dataclass(frozen=True)
class Merge:
    """Branches, and the unit that replaces them, which goes into `host`, one of their own nodes."""

    branches: list[Branch]
    host: ir.Node
    unit: Unit


def plan_merges(network: Network, root: ir.Node) -> tuple[list[Merge], list[Branch]]:
    """The merges within one sum, and the branches that stay as they are."""
    branches = list(branches_of(network, root))
    by_source = defaultdict(list)
    for branch in branches:
        by_source[branch.source].append(branch)
    merges = []
    for source, parallel in by_source.items():
        for group in _groups(network, source, parallel) if len(parallel) > 1 else ():
            with suppress(Blocked):
                merges.append(_merge(network, group))
    merged = {branch for merge in merges for branch in merge.branches}
    return merges, [branch for branch in branches if branch not in merged]


def apply_merges(network: Network, root: ir.Node, merges: list[Merge], others: list[Branch]) -> None:
    editor, analysis = network.editor, network.analysis
    terms: dict[int, list[ir.Value]] = {1: [], -1: []}
    had_sum = any(op(node) == "Sum" for branch in others for node in branch.end.consumers())
    for merge in merges:
        host, source, output = merge.host, merge.branches[0].source, merge.host.outputs[0]
        editor.move(host, before=root)
        editor.set_input(host, 0, source)
        editor.rename(output)
        output.shape = None
        analysis.add(output, analysis.info(merge.branches[0].end))
        network.set_unit(host, merge.unit)
        terms[1].append(output)
    for branch in others:
        terms[branch.sign].append(branch.end)

    def join(kind: str, *values: ir.Value) -> ir.Value:
        return editor.add_node(root, kind, values).outputs[0]

    # A Sum stays a Sum, so that the graph gains no nodes.
    sums = [join("Sum", *v) if had_sum and len(v) > 2 else reduce(partial(join, "Add"), v) for v in terms.values() if v]
    result = reduce(partial(join, "Sub"), sums)
    analysis.add(result, analysis.info(root.outputs[0]))
    editor.replace(root.outputs[0], result)


@dataclass
class _Group:
    """Branches that fit one window, and what they would cost apart."""

    members: dict[Branch, Linear]
    window: Window
    groups: int
    cost: int

    def joined(self, other: "_Group", sizes: Shape) -> "_Group | None":
        mine, theirs = (next(iter(group.members.values())) for group in (self, other))
        window = self.window.union(other.window, sizes)
        if window is None or (mine.inputs, mine.outputs) != (theirs.inputs, theirs.outputs):
            return None
        return _Group(self.members | other.members, window, math.gcd(self.groups, other.groups), self.cost + other.cost)

    @property
    def pays(self) -> bool:
        layer = next(iter(self.members.values()))
        return layer.outputs * layer.inputs // self.groups * math.prod(self.window.kernel) <= self.cost


def _groups(network: Network, source: ir.Value, branches: list[Branch]) -> list[_Group]:
    """Divide parallel branches into groups that each cost no more as one layer."""
    shape = network.analysis.shape(source) or ()
    layers = [layer for branch in branches for layer in branch.layers]
    axis = layers[0].axis if layers else 1 - len(shape)
    if not 0 < -axis <= len(shape) or not isinstance(channels := shape[axis], int):
        return []
    alike: dict[object, _Group] = {}
    for branch in branches:
        with suppress(Blocked):
            layer = as_layer(branch, channels, axis)
            cost = sum(part.cost for part in branch.layers) or channels * bool(branch.steps)
            group = alike.setdefault((layer.weights.shape, layer.window), _Group({}, layer.window, layer.groups, 0))
            group.members[branch], group.cost = layer, group.cost + cost
    sizes = spatial_sizes(shape, -1 - axis)
    waiting, settled = sorted(alike.values(), key=lambda group: -group.cost), []
    while waiting:
        # Joining goes on through unions that do not pay yet, as a later branch may fill their gaps.
        best = whole = waiting.pop(0)
        for other in waiting:
            whole = whole.joined(other, sizes) or whole
            best = both if (both := best.joined(other, sizes)) and both.pays else best
        settled.append(whole if whole.pays else best)
        waiting = [group for group in waiting if next(iter(group.members)) not in settled[-1].members]
    return [group for group in settled if len(group.members) > 1 and group.pays]


def _merge(network: Network, group: _Group) -> Merge:
    branches, layer = list(group.members), total(list(group.members.values()), group.window)
    nodes = [node for branch in branches for node in branch.nodes]
    # Pools alone stay pools, which are often several times as fast as a convolution.
    is_map = not any(branch.layers for branch in branches)
    hosts = [node for node in nodes if op(node) in ([BATCHNORM] if is_map else LAYERS)]
    if not hosts:
        raise Blocked("has no layer")
    # Weights that stay on disk are summed again when they are written, and so never fill the memory.
    unit: Unit = (
        layer if network.analysis.has_external_data else replace(layer, weights=Weights.of(layer.weights.read()))
    )
    if is_map:
        norm = network.norm(hosts[0])
        unit = replace(norm, map=along(norm.axis, np.ravel(layer.weights.read()), layer.bias))
    network.check_unit(hosts[0], unit)
    return Merge(branches, hosts[0], unit)
