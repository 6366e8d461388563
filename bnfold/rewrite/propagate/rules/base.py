"""What a rule is, and how one is registered.

A rule moves a transform from a node's output to its inputs (backward), or from its inputs to its outputs (forward),
so that the result stays the same. Where it cannot, it raises Blocked.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from bnfold.algebra.affine import Affine, Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import Shape
from bnfold.graph.nodes import BATCHNORM, op, operand, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView

Transforms = dict[int, Affine]  # by the index of an input or output


@dataclass(frozen=True)
class Moves:
    """Where the transforms are after the crossing."""

    inputs: Transforms = field(default_factory=dict)
    outputs: Transforms = field(default_factory=dict)


class Site(NamedTuple):
    """A node that is being crossed."""

    model: ModelView
    node: ir.Node
    forward: bool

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
        """An axis of the first input, counted from the end as transforms do."""
        return axis % self.rank - self.rank

    def constant(self, index: int) -> Array | None:
        """An input that may be left out, but that must otherwise be constant."""
        value = operand(self.node, index)
        if value and not self.model.analysis.is_constant(value):
            raise Blocked("has settings that are computed at run time", Cause.DYNAMIC)
        return self.model.analysis.constant(value)


Rule = Callable[[Site, Transforms], Moves]
RULES: dict[str, Rule] = {}


def is_absorber(node: ir.Node | None) -> bool:
    """Whether a node has parameters, in which a transform ends."""
    return op(node) == BATCHNORM or has(node, Tag.LAYER)


def rule_for(node: ir.Node) -> Rule:
    if op(node) not in RULES:
        raise Blocked("has no rule for a scale or a shift", Cause.INEXACT if op(node) else Cause.UNKNOWN)
    return RULES[node.op_type]


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    """Register a rule. Going forward it gets the transforms on the inputs, and going backward that on one output."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def unary(*op_types: str) -> Callable[[Callable[[Site, Affine], Affine]], Rule]:
    """Register a rule for an operator with one data input. It returns the transform for the other side."""

    def register(cross: Callable[[Site, Affine], Affine]) -> Rule:
        def move(site: Site, transforms: Transforms) -> Moves:
            if set(transforms) != {0}:
                raise Blocked("uses the tensor for something other than its data")
            moved = {0: cross(site, transforms[0])}
            return Moves(outputs=moved) if site.forward else Moves(inputs=moved)

        return rule(*op_types)(move)

    return register


def no_shift(transform: Affine, why: str = "cannot pass a shift") -> Affine:
    if transform.shifts:
        raise Blocked(why)
    return transform


def not_negative(transform: Affine) -> Affine:
    if (transform.scale < 0).any():
        raise Blocked("cannot pass a negative scale")
    return transform


def not_along(transform: Affine, axes: range | list[int]) -> Affine:
    if not transform.sizes.keys().isdisjoint(axes):
        raise Blocked("works along the channel axis")
    return transform
