"""Questions that other passes put to the rules for maps."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Affine, along
from bnfold.algebra.blocked import Blocked
from bnfold.graph.view import ModelView
from bnfold.rewrite.passes.fold_maps.rules import RULES, Maps, Site


def across(model: ModelView, node: ir.Node, step: Affine) -> Maps:
    """What a map on a node's data becomes on its outputs. No numbers move, so none can lose digits."""
    model.check_editable(node)
    return RULES[node.op_type](Site(model, node, True, lambda: suppress(Blocked)), {0: step}).outputs


def passes_shift(model: ModelView, node: ir.Node, axis: int, channels: int) -> bool:
    """Whether a constant for each channel comes out as it goes in, at the border too."""
    try:
        return bool(across(model, node, along(axis, shift=np.arange(channels) + 1.0)))
    except Blocked:
        return False
