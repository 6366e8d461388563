"""What a pass is, and the edit that it plans."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import fixed
from bnfold.graph.analysis import Analysis
from bnfold.graph.cost import nominal_shapes
from bnfold.graph.view import ModelView, Parameters
from bnfold.reports import Action
from bnfold.rewrite.options import Options

Edge = tuple[ir.Node, int]  # a node, and the index of one of its inputs
# A float64 array holds exact numbers, which are rounded to the type of the node's data. A tensor is stored as it is.
Operand: TypeAlias = "ir.Value | New | Array | ir.TensorProtocol | None"


@dataclass(frozen=True, eq=False)
class New:
    """The output of a node that is yet to be made. It goes just before the first place that needs it."""

    op_type: str
    inputs: Sequence[Operand]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    parameters: Parameters | None = None
    like: ir.Node | None = None  # the node that it takes over from, with its name and attributes

    @classmethod
    def copy(cls, node: ir.Node, source: Operand, parameters: Parameters | None = None) -> New:
        """A node as it is, but on another tensor and perhaps with other parameters."""
        return cls(node.op_type, [source, *node.inputs[1:]], parameters=parameters, like=node)


@dataclass
class Edit:
    """One rewrite. Whatever it leaves unread is removed."""

    parameters: dict[ir.Node, Parameters] = field(default_factory=dict)
    inputs: dict[Edge, Operand] = field(default_factory=dict)
    attributes: dict[ir.Node, Mapping[str, Any]] = field(default_factory=dict)  # None removes one
    replacements: dict[ir.Value, Operand] = field(default_factory=dict)  # each by something with the same numbers
    changed: dict[ir.Value, None] = field(default_factory=dict)  # tensors that get other numbers, and so other names
    gains: dict[ir.Value, Array] = field(default_factory=dict)  # how far some of those have grown since the original
    noise: float = 0  # what it is estimated to add in int8, in multiples of one layer's own
    inlined: dict[ir.Node, ir.Graph] = field(default_factory=dict)  # subgraphs that move to just before their nodes
    unread: Sequence[ir.Value] = ()  # tensors that nothing read even before
    counts: Mapping[str, int] = field(default_factory=dict)  # to be added to the report's fields of these names
    destinations: Sequence[ir.Node] = ()  # where the BatchNorms that it removes have gone
    notes: Sequence[str] = ()


class Pass(ABC):
    """One kind of rewrite. It is made anew for each sweep over the graph, so it may remember what it has seen."""

    name: ClassVar[str]  # reads before a node, as in "folding BatchNormalization 'bn1'"
    op_types: ClassVar[Container[str]]
    action: ClassVar[Action] = "folded"  # what becomes of a BatchNorm that it removes
    counter: ClassVar[str | None] = None  # the report's field that counts the nodes that it saves

    def __init__(self, model: ModelView, options: Options) -> None:
        self.model, self.analysis, self.options = model, model.analysis, options
        self.notes: set[str] = set()  # for the user, on what it could not do

    @cached_property
    def _nominal(self) -> Analysis:
        model = self.model.origins.model
        return Analysis(model, nominal_shapes(model, self.analysis))

    def positions(self, value: ir.Value, axis: int) -> int:
        """How many numbers a tensor has in each channel. Where sizes are open, it is for inputs of a usual size."""
        if not (shape := fixed(self.analysis.shape(value)) or fixed(self._nominal.shape(value))) or -axis > len(shape):
            raise Blocked("works on a tensor whose size is not known", Cause.DYNAMIC)
        return math.prod(shape) // max(shape[axis], 1)

    @abstractmethod
    def plan(self, node: ir.Node) -> Edit | None:
        """Changes nothing. Returns None if there is nothing to do here, and raises Blocked if it cannot be done.

        For rewriting to end, the edit must lower the multiplications or the nodes, or leave nothing that matches again.
        """
