"""The tensors between some layers and the next, whose channels must be narrowed together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.channels import ValueRange
from bnfold.algebra.linear import Linear
from bnfold.graph.view import ModelView
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.target_shapes import Entry
from bnfold.rewrite.policy.runtimes import Width

PINNED = 0  # a channel that always stays, and with it all that are tied to it

Narrowing = Callable[[Array, Edit], None]  # given which channels are kept, adds what one node needs to the edit


class Channels(NamedTuple):
    """A tensor's channel axis. `numbers` holds, for each position, the id of its channel within the region."""

    axis: int  # counted from the end
    numbers: Array
    range: ValueRange

    def take(self, positions: Array, axis: int | None = None) -> "Channels":
        return Channels(axis or self.axis, self.numbers[positions], self.range.take(positions))


@dataclass
class Region:
    """What is learnt on the way from the layers that produce some channels to those that read them."""

    model: ModelView
    whole_groups: bool  # a grouped layer loses whole groups, rather than as many channels from each
    tensors: dict[ir.Value, Channels] = field(default_factory=dict)
    count: int = PINNED + 1
    ties: list[tuple[Array, Array]] = field(default_factory=list)
    widths: list[Width] = field(default_factory=list)
    layers: dict[ir.Node, Linear] = field(default_factory=dict)
    readers: list[ir.Node] = field(default_factory=list)
    narrowings: list[Narrowing] = field(default_factory=list)
    sizes: dict[Entry, Channels] = field(default_factory=dict)  # the shape entries that hold a channel count
    size_users: dict[tuple[ir.Node, Entry], Channels] = field(default_factory=dict)  # those not yet accounted for

    def fresh(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def tie(self, first: Array, second: Array) -> None:
        """These channels stay or go in pairs, as the two sides of a sum do."""
        self.ties.append((first, second))

    def pin(self, numbers: Array) -> None:
        self.tie(numbers, np.full_like(numbers, PINNED))

    def channels(self, value: ir.Value, axis: int) -> Channels | None:
        """A tensor's channels along an axis, or None if it is broadcast there. Untracked channels are pinned."""
        known, shape = self.tensors.get(value), self.model.analysis.shape(value)
        if known and known.axis == axis:
            return known
        if known:
            self.pin(known.numbers)
        size = None if shape is None else shape[axis] if -axis <= len(shape) else 1
        if not isinstance(size, int):
            raise Blocked("reads a tensor whose number of channels is not known", Cause.DYNAMIC)
        if size == 1:
            return None
        return Channels(axis, np.full(size, PINNED), ValueRange.unbounded(size, self.model.precision(value)))
