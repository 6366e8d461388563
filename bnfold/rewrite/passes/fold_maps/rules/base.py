"""What a rule is, and how one is registered."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import Shape
from bnfold.graph.nodes import operand, required
from bnfold.graph.view import ModelView

Maps = dict[int, Affine]


@dataclass(frozen=True)
class Moves:
    """Where the maps are after the crossing, by the index of the input or output."""

    inputs: Maps = field(default_factory=dict)
    outputs: Maps = field(default_factory=dict)


class Site(NamedTuple):
    """A node that is being crossed."""

    model: ModelView
    node: ir.Node
    forward: bool
    if_exact: Callable[[], AbstractContextManager[None]]  # within it, a Blocked counts only if no other follows

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.model.analysis.shape(value)) is None:
            raise Blocked("works on a tensor of unknown rank", Cause.DYNAMIC)
        return shape

    @property
    def input_shape(self) -> Shape:
        return self.shape(required(self.node))

    @property
    def rank(self) -> int:
        return len(self.input_shape)

    def axis(self, axis: int) -> int:
        """An axis of the first input, counted from the end as maps do."""
        return axis % self.rank - self.rank

    def constant(self, index: int) -> Array | None:
        """An input that may be left out, but that must otherwise be constant."""
        value = operand(self.node, index)
        if value and not self.model.analysis.is_constant(value):
            raise Blocked("has settings that are computed at run time", Cause.DYNAMIC)
        return self.model.analysis.constant(value)


Rule = Callable[[Site, Maps], Moves]
RULES: dict[str, Rule] = {}


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    """Register a rule. It gets the maps on the inputs if it goes forward, and else the map on one output."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def unary(*op_types: str) -> Callable[[Callable[[Site, Affine], Affine]], Rule]:
    """Register a rule between the first input and the first output. It returns the map for the other side."""

    def register(cross: Callable[[Site, Affine], Affine]) -> Rule:
        def move(site: Site, maps: Maps) -> Moves:
            if set(maps) != {0}:
                raise Blocked("uses the tensor for something other than its data")
            moved = {0: cross(site, maps[0])}
            return Moves(outputs=moved) if site.forward else Moves(inputs=moved)

        return rule(*op_types)(move)

    return register


def no_shift(step: Affine, why: str = "cannot pass a shift") -> Affine:
    if step.shifts:
        raise Blocked(why)
    return step


def not_negative(step: Affine) -> Affine:
    if (step.scale < 0).any():
        raise Blocked("cannot pass a negative scale")
    return step


def not_along(step: Affine, axes: range | list[int]) -> Affine:
    if not step.sizes.keys().isdisjoint(axes):
        raise Blocked("works along the channel axis")
    return step
