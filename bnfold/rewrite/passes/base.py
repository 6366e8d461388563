"""What a pass is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from functools import cached_property
from typing import ClassVar

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.dims import fixed
from bnfold.graph.analysis import Analysis
from bnfold.graph.cost import nominal_shapes
from bnfold.graph.nodes import op, subgraphs, walk
from bnfold.graph.view import ModelView
from bnfold.reports import Action
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.options import Options
from bnfold.rewrite.policy.int8 import Int8Budget
from bnfold.rewrite.policy.precision import PrecisionBudget


class Context:
    """What all the passes over one model share: the graph, the user's options, and the policies that keep a budget."""

    def __init__(self, model: ModelView, options: Options) -> None:
        self.model, self.options = model, options
        self.int8, self.precision = Int8Budget(model), PrecisionBudget(model)


class Pass(ABC):
    """One kind of rewrite. An instance serves one model, and its cached properties last for one sweep over it."""

    name: ClassVar[str]  # users type it, so it never changes
    op_types: ClassVar[Container[str]]
    action: ClassVar[Action] = "folded"  # what becomes of a BatchNorm that it removes
    counter: ClassVar[str | None] = None  # the report's field that counts the nodes that it saves

    def __init__(self, context: Context) -> None:
        self.context, self.options = context, context.options
        self.model, self.analysis = context.model, context.model.analysis
        self.notes: set[str] = set()  # for the user

    @abstractmethod
    def plan(self, node: ir.Node) -> Edit | None:
        """Returns None if there is nothing to do here, and raises Blocked if it cannot be done.

        It leaves the graph alone: the driver commits every edit that is returned. So that rewriting ends, an edit
        must lower the multiplications or the nodes, or leave nothing that matches again.
        """

    def end_sweep(self) -> None:
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def earlier(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The producer of a tensor, if it is of one of these types and may be edited."""
        node = value.producer() if value else None
        return node if node is not None and op(node) in op_types and self.model.is_editable(node) else None

    def positions(self, value: ir.Value, axis: int) -> int:
        """The elements per channel. A dynamic batch counts as 1, and other dynamic input sizes as NOMINAL_SIZE."""
        shape = fixed(self.analysis.shape(value)) or fixed(self._nominal.shape(value))
        if not shape or -axis > len(shape):
            raise Blocked("works on a tensor whose size is not known", Cause.DYNAMIC)
        return math.prod(shape) // max(shape[axis], 1)

    @cached_property
    def _nominal(self) -> Analysis:
        model = self.model.origins.model
        return Analysis(model, nominal_shapes(model, self.analysis))


class AnyType:
    """The `op_types` of a pass that looks at every node that computes something."""

    def __contains__(self, op_type: object) -> bool:
        return op_type != "Constant"


class Tidying(Pass):
    """A pass that removes nodes and leaves the layers' arithmetic as it is."""

    counter = "nodes_tidied"

    def holds_kept(self, node: ir.Node) -> bool:
        """Whether --keep spares something in a node's subgraphs."""
        inner = (each for body in subgraphs(node) for each in walk(body))
        return any(map(self.model.is_spared, inner))

    def must_stay_computed(self, value: ir.Value) -> bool:
        """Whether a reader breaks a rule of ONNX that runtimes check only on stored tensors, as they load a model."""
        return any(reader in self.analysis.invalid for reader in value.consumers())

    def bypass(self, node: ir.Node, source: ir.Value) -> Edit | None:
        """Use a tensor in place of a node's result. An Identity stays if a graph output needs it for its name."""
        result = node.outputs[0]
        if self.analysis.is_constant(source) and self.must_stay_computed(result):
            return None
        if op(node) == "Identity" and result.is_graph_output():
            is_free = source.producer() is not None and source.graph is result.graph and not source.is_graph_output()
            if not is_free or self.model.origins[node].name is None:
                return None
        return Edit(replacements={result: source})
