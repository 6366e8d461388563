"""An edit: what a pass wants changed, described without touching the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.graph.view import Parameters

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
    attributes: dict[ir.Node, Mapping[str, Any]] = field(default_factory=dict)  # a value of None removes one
    replacements: dict[ir.Value, Operand] = field(default_factory=dict)  # each by something with equal values
    changed: dict[ir.Value, None] = field(default_factory=dict)  # tensors that get other values, and so new names
    inlined: dict[ir.Node, ir.Graph] = field(default_factory=dict)  # subgraphs that move to just before their nodes
    unread: Sequence[ir.Value] = ()  # tensors that were dead even before the edit
    counts: Mapping[str, int] = field(default_factory=dict)  # to be added to the report's fields of these names
    destinations: Sequence[ir.Node] = ()  # where the BatchNorms that it removes have gone
    notes: Sequence[str] = ()
