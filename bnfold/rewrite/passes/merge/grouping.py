"""Which of some parallel branches are worth joining."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import Shape
from bnfold.algebra.linear import Linear
from bnfold.algebra.window import Window
from bnfold.graph.ops.layers import spatial_sizes
from bnfold.graph.view import ModelView
from bnfold.rewrite.passes.merge.branches import Branch, as_layer


@dataclass
class Group:
    """Branches that fit one window, and what they would cost apart."""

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
