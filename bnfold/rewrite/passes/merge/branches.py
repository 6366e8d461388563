"""The terms of a sum, each traced back as a linear function of an earlier tensor, and which of them fit one layer."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.combine import chained, identity
from bnfold.algebra.dims import Shape
from bnfold.algebra.linear import Linear
from bnfold.algebra.window import Window
from bnfold.graph.nodes import attribute, has_other_results, op, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.layers import read_pool, spatial_sizes
from bnfold.graph.ops.low_precision import LowPrecision
from bnfold.graph.view import ModelView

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


def is_root(model: ModelView, node: ir.Node) -> bool:
    """Whether a node is the last of a tree of additions."""
    return _is_sum(model, node) and not _is_sum(model, sole_reader(node.outputs[0]))


def _is_sum(model: ModelView, node: ir.Node | None) -> bool:
    if node is None or not has(node, Tag.SUM) or not model.is_editable(node):
        return False
    return all(node.inputs) and (op(node) == "Sum" or not any(map(model.analysis.is_constant, node.inputs)))


def branches_of(model: ModelView, root: ir.Node) -> Iterator[Branch]:
    waiting = [(1, root.outputs[0])]
    while waiting:
        sign, value = waiting.pop()
        node = value.producer()
        if node is not None and (node is root or (sole_reader(value) and _is_sum(model, node))):
            signs = (sign, -sign) if op(node) == "Sub" else (sign,) * len(node.inputs)
            waiting += reversed(list(zip(signs, filter(None, node.inputs), strict=True)))
        else:
            yield follow(model, Branch(sign, value, value))


def follow(model: ModelView, branch: Branch, most_layers: int = _LAYERS_IN_A_BRANCH) -> Branch:
    """Extend a branch backward through the linear nodes that serve nothing else."""
    layers = 0
    with suppress(Blocked):
        while (node := branch.source.producer()) is not None and sole_reader(branch.source):
            if has_other_results(node):
                break
            step, index = _linear_step(model, node)
            if (layers := layers + isinstance(step, Linear)) > most_layers:
                break
            branch.nodes.append(node)
            branch.steps.append(step)
            branch.source = required(node, index)
    branch.nodes.reverse()
    branch.steps.reverse()
    return branch


def _linear_step(model: ModelView, node: ir.Node) -> tuple[Affine | Linear, int]:
    model.check_editable(node)
    if (
        has(node, Tag.LAYER)
        and not attribute(node, "transA")
        and not isinstance(model.layer(node).weights, LowPrecision)
    ):
        return model.layer(node), 0
    if op(node) == "AveragePool":
        return read_pool(model.analysis, node), 0
    if step := model.affine_of(node):
        return step
    raise Blocked("is not linear")


def as_layer(branch: Branch, channels: int, axis: int) -> Linear:
    """The whole branch as one layer, on a source that has `channels` along `axis`."""
    layer, leading = None, IDENTITY
    for step in [*branch.steps, Affine(branch.sign)]:
        if isinstance(step, Affine):
            layer, leading = (layer.after(step), leading) if layer else (None, leading.then(step))
        else:
            layer = chained(layer, step) if layer else step.before(leading)
    layer = layer or identity(channels, -1 - axis).after(leading)
    if layer.axis != axis or layer.inputs != channels:
        raise Blocked("works on another axis")
    return layer


@dataclass
class Group:
    """Branches that can merge into one kernel, and their total multiplications if they stay separate."""

    members: dict[Branch, Linear]
    window: Window
    groups: int
    cost: int

    def joined(self, other: "Group", sizes: Shape) -> "Group | None":
        mine, theirs = (next(iter(group.members.values())) for group in (self, other))
        window = self.window.union(other.window, sizes)
        if window is None or (mine.inputs, mine.outputs) != (theirs.inputs, theirs.outputs):
            return None
        return Group(self.members | other.members, window, math.gcd(self.groups, other.groups), self.cost + other.cost)

    @property
    def pays(self) -> bool:
        layer = next(iter(self.members.values()))
        return layer.outputs * layer.inputs // self.groups * math.prod(self.window.kernel) <= self.cost


def groups_of(model: ModelView, source: ir.Value, branches: list[Branch]) -> list[Group]:
    """Divide parallel branches into groups that each cost no more as one layer. Raises Blocked if there is none."""
    shape = model.analysis.shape(source) or ()
    layers = [layer for branch in branches for layer in branch.layers]
    axis = layers[0].axis if layers else 1 - len(shape)
    if not 0 < -axis <= len(shape) or not isinstance(channels := shape[axis], int):
        raise Blocked("adds branches whose number of channels is not known", Cause.DYNAMIC)
    alike: dict[object, Group] = {}
    obstacle = None
    for branch in branches:
        try:
            layer = as_layer(branch, channels, axis)
        except Blocked as blocked:
            obstacle = Blocked(f"adds a branch with a layer that {blocked}", blocked.cause)
        else:
            cost = sum(part.cost for part in branch.layers) or channels * bool(branch.steps)
            group = alike.setdefault((layer.weights.shape, layer.window), Group({}, layer.window, layer.groups, 0))
            group.members[branch], group.cost = layer, group.cost + cost
    sizes = spatial_sizes(shape, -1 - axis)
    waiting, settled = sorted(alike.values(), key=lambda group: -group.cost), []
    while waiting:
        # Joining goes on through unions that do not pay yet, as a later branch may fill their gaps.
        best = whole = waiting.pop(0)
        for other in waiting:
            whole = whole.joined(other, sizes) or whole
            best = both if (both := best.joined(other, sizes)) and both.pays else best
        if len(whole.members) > 1 and not whole.pays:
            obstacle = Blocked("adds branches that would need more multiplications as one layer", Cause.NO_GAIN)
        settled.append(whole if whole.pays else best)
        waiting = [group for group in waiting if next(iter(group.members)) not in settled[-1].members]
    if not (groups := [group for group in settled if len(group.members) > 1 and group.pays]):
        raise obstacle or Blocked("adds branches whose outputs do not lie at the same positions for every input size")
    return groups
