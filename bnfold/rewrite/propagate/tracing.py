"""Read-only queries of the rules for one node, for code that traces channels or statistics."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along
from bnfold.algebra.blocked import Blocked
from bnfold.graph.nodes import op
from bnfold.graph.view import ModelView
from bnfold.rewrite.propagate.rules.base import RULES, Site, Transforms, rule_for


def can_cross(node: ir.Node | None) -> bool:
    """Whether the operator has a rule."""
    return op(node) in RULES


def across(model: ModelView, node: ir.Node, transforms: Transforms) -> Transforms:
    """What transforms on a node's inputs become on its outputs, both by index. Raises Blocked if they cannot cross."""
    model.check_editable(node)
    return rule_for(node)(Site(model, node, forward=True), transforms).outputs


def trace_channels(model: ModelView, node: ir.Node, axis: int, channels: int) -> dict[int, tuple[int, Array]]:
    """For each output of a node that keeps channels apart: their axis, and which channel each position comes from.

    A scale stays with its channel, so one that is different for each shows where they go.
    """
    traced = {}
    for index, moved in across(model, node, {0: along(axis, np.arange(channels) + 1.0)}).items():
        if len(moved.sizes) != 1 or not moved.fits(model.analysis.shape(node.outputs[index])):
            raise Blocked("spreads the channels over several axes, or leaves only one")
        traced[index] = min(moved.sizes), moved.scale.ravel().astype(int) - 1
    return traced


def passes_shift(model: ModelView, node: ir.Node, axis: int, channels: int) -> bool:
    """Whether a per-channel shift commutes with the node, at padded borders too."""
    try:
        return bool(across(model, node, {0: along(axis, shift=np.arange(channels) + 1.0)}))
    except Blocked:
        return False
