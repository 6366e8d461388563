"""Turns a sum of linear branches of one tensor into one layer."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.dims import Shape
from bnfold.algebra.linear import Linear, Weights, identity, total
from bnfold.algebra.window import Window
from bnfold.graph.layers import LAYERS, read_pool, spatial_sizes
from bnfold.graph.network import Network, Unit
from bnfold.graph.nodes import BATCHNORM, attribute, op, operand, required, sole_reader
from bnfold.graph.quantised import quantiser_of

_LAYERS_IN_A_BRANCH = 3


@dataclass(eq=False)
class Branch:
    """One term of a sum: `sign * end`, where `nodes` lead from `source` to `end`."""

    sign: int
    end: ir.Value
    source: ir.Value
    nodes: list[ir.Node] = field(default_factory=list)
    steps: list[Affine | Linear] = field(default_factory=list)

    @property
    def layers(self) -> list[Linear]:
        return [step for step in self.steps if isinstance(step, Linear)]


@dataclass(frozen=True)
class Merge:
    """Branches, and the unit that replaces them, which goes into `host`, one of their own nodes."""

    branches: list[Branch]
    host: ir.Node
    unit: Unit


def is_root(network: Network, node: ir.Node) -> bool:
    """Whether a node is the last of a tree of additions."""
    return _is_sum(network, node) and not _is_sum(network, sole_reader(node.outputs[0]))


def plan_merges(network: Network, root: ir.Node) -> tuple[list[Merge], list[Branch]]:
    """The merges within one sum, and the branches that stay as they are."""
    branches = list(_branches(network, root))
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
    editor, facts = network.editor, network.facts
    terms: dict[int, list[ir.Value]] = {1: [], -1: []}
    had_sum = any(op(node) == "Sum" for branch in others for node in branch.end.consumers())
    for merge in merges:
        host, source, output = merge.host, merge.branches[0].source, merge.host.outputs[0]
        editor.move(host, before=root)
        editor.set_input(host, 0, source)
        editor.rename(output)
        output.shape = None
        facts.add(output, facts.info(merge.branches[0].end))
        network.set_unit(host, merge.unit)
        terms[1].append(output)
    for branch in others:
        terms[branch.sign].append(branch.end)

    def join(kind: str, *values: ir.Value) -> ir.Value:
        return editor.add_node(root, kind, values).outputs[0]

    # A Sum stays a Sum, so that the graph gains no nodes.
    sums = [join("Sum", *v) if had_sum and len(v) > 2 else reduce(partial(join, "Add"), v) for v in terms.values() if v]
    result = reduce(partial(join, "Sub"), sums)
    facts.add(result, facts.info(root.outputs[0]))
    editor.replace(root.outputs[0], result)


def _is_sum(network: Network, node: ir.Node | None) -> bool:
    if node is None or op(node) not in ("Add", "Sub", "Sum") or not network.is_editable(node):
        return False
    return all(node.inputs) and (op(node) == "Sum" or not any(map(network.facts.is_constant, node.inputs)))


def _branches(network: Network, root: ir.Node) -> Iterator[Branch]:
    waiting = [(1, root.outputs[0])]
    while waiting:
        sign, value = waiting.pop()
        node = value.producer()
        if node is not None and (node is root or (sole_reader(value) and _is_sum(network, node))):
            signs = (sign, -sign) if op(node) == "Sub" else (sign,) * len(node.inputs)
            waiting += reversed(list(zip(signs, filter(None, node.inputs), strict=True)))
        else:
            yield _follow(network, Branch(sign, value, value))


def _follow(network: Network, branch: Branch) -> Branch:
    """Extend a branch backward through the linear nodes that serve nothing else."""
    layers = 0
    with suppress(Blocked):
        while (node := branch.source.producer()) is not None and sole_reader(branch.source):
            if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
                break
            step, index = _linear_step(network, node)
            if (layers := layers + isinstance(step, Linear)) > _LAYERS_IN_A_BRANCH:
                break
            branch.nodes.append(node)
            branch.steps.append(step)
            branch.source = required(node, index)
    branch.nodes.reverse()
    branch.steps.reverse()
    return branch


def _linear_step(network: Network, node: ir.Node) -> tuple[Affine | Linear, int]:
    network.check_editable(node)
    if op(node) in LAYERS and not quantiser_of(node) and not attribute(node, "transA"):
        return network.layer(node), 0
    if op(node) == "AveragePool":
        return read_pool(network.facts, node), 0
    if op(node) in ("Identity", "Neg") or (op(node) == "Dropout" and operand(node, 2) is None):
        return Affine(-1.0) if op(node) == "Neg" else IDENTITY, 0
    if step := network.step(node):
        return step
    raise Blocked("is not linear")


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
    shape = network.facts.shape(source) or ()
    layers = [layer for branch in branches for layer in branch.layers]
    axis = layers[0].axis if layers else 1 - len(shape)
    if not 0 < -axis <= len(shape) or not isinstance(channels := shape[axis], int):
        return []
    alike: dict[object, _Group] = {}
    for branch in branches:
        with suppress(Blocked):
            layer = _as_layer(branch, channels, axis)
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


def _as_layer(branch: Branch, channels: int, axis: int) -> Linear:
    layer, leading = None, IDENTITY
    for step in [*branch.steps, Affine(branch.sign)]:
        if isinstance(step, Affine):
            layer, leading = (layer.after(step), leading) if layer else (None, leading.then(step))
        else:
            layer = layer.then(step) if layer else step.before(leading)
    layer = layer or identity(channels, -1 - axis).after(leading)
    if layer.axis != axis or layer.inputs != channels:
        raise Blocked("works on another axis")
    return layer


def _merge(network: Network, group: _Group) -> Merge:
    branches, layer = list(group.members), total(list(group.members.values()), group.window)
    nodes = [node for branch in branches for node in branch.nodes]
    # Pools alone stay pools, which are often several times as fast as a convolution.
    is_map = not any(branch.layers for branch in branches)
    hosts = [node for node in nodes if op(node) in ([BATCHNORM] if is_map else LAYERS)]
    if not hosts:
        raise Blocked("has no layer")
    # Weights that stay on disk are summed again when they are written, and so never fill the memory.
    unit: Unit = layer if network.facts.has_external_data else replace(layer, weights=Weights.of(layer.weights.read()))
    if is_map:
        norm = network.norm(hosts[0])
        unit = replace(norm, map=along(norm.axis, np.ravel(layer.weights.read()), layer.bias))
    network.check_unit(hosts[0], unit)
    return Merge(branches, hosts[0], unit)
