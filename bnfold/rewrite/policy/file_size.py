"""When a rewrite may make the file larger: only to remove a BatchNorm, and only by a copy of shared weights."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM, op, reads, required
from bnfold.graph.ops.batchnorm import is_part_of_batchnorm
from bnfold.graph.ops.layers import needs_add, weights_of
from bnfold.graph.ops.low_precision import LowPrecision, is_low_precision, stored_sources
from bnfold.rewrite.propagate import Propagation


def _is_shared(analysis: Analysis, value: ir.Value) -> bool:
    """Whether most of the data behind a constant would stay in the file for other readers, if one got a copy."""
    behind = stored_sources(analysis, value, lambda _: True)
    private = stored_sources(analysis, value, lambda each: len(reads(each)) == 1 and not each.is_graph_output())
    shared = sum(analysis.info(source).nbytes for source in set(behind).difference(private))
    return 2 * shared > analysis.info(value).nbytes


def would_grow(analysis: Analysis, layer: ir.Node) -> bool:
    """Whether new weights for a layer would enlarge the file."""
    return _is_shared(analysis, required(layer, 1)) or is_low_precision(analysis, required(layer, 1))


def check_copy(analysis: Analysis, weights: ir.Value, removed: Sequence[ir.Node]) -> list[str]:
    """For an edit that stores these weights anew and removes some nodes. Returns notes, or raises Blocked."""
    if is_low_precision(analysis, weights):
        raise Blocked(f"would need '{weights.name}' stored in full, which makes the file larger", Cause.LARGER)
    if not _is_shared(analysis, weights):
        return []
    if not any(is_part_of_batchnorm(analysis, node) for node in removed):
        raise Blocked(f"would need a copy of the shared weights '{weights.name}'", Cause.LARGER)
    return [f"copied the shared weights '{weights.name}' to remove a BatchNorm"]


def check_fold(fold: Propagation, removed: ir.Node) -> list[str]:
    """Raises Blocked if a fold adds nodes, or weights that it may not. Returns notes for the user."""
    model, analysis, notes = fold.model, fold.model.analysis, []
    spare_adds = int(op(removed) == BATCHNORM)  # one Add may take a BatchNorm's place
    try:
        for node, new in fold.edit.parameters.items():
            if not isinstance(new, Linear):
                continue
            gains_add = needs_add(analysis, node, new)
            if (spare_adds := spare_adds - gains_add) < 0:
                raise Blocked("has no bias, so the graph would gain an Add", Cause.NO_GAIN)
            if not isinstance(new.weights, LowPrecision) and (gains_add or not new.has_scales_of(model.linear(node))):
                notes += check_copy(analysis, weights_of(analysis, node), [removed])
        for (node, index), constant in fold.edit.inputs.items():
            if np.squeeze(np.asarray(constant)).ndim > 1:  # a vector takes no more room than the node that goes
                notes += check_copy(analysis, required(node, index), [removed])
    except Blocked as blocked:
        raise fold.blame(node, blocked) from None
    return notes
