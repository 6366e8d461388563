"""Only the removal of a BatchNorm may make the file larger, and only by a copy of shared weights."""

from collections.abc import Sequence

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.analysis import Analysis
from bnfold.graph.ops.spelled_out import is_part_of_batchnorm
from bnfold.graph.storage import is_narrow, would_grow


def notes_on_copies(analysis: Analysis, weights: ir.Value, removed: Sequence[ir.Node]) -> list[str]:
    """For an edit that stores these weights anew and removes some nodes. Raises Blocked if it may not."""
    if not would_grow(analysis, weights):
        return []
    if is_narrow(analysis, weights):
        raise Blocked(f"would need '{weights.name}' stored in full, which makes the file larger", Cause.LARGER)
    if not any(is_part_of_batchnorm(analysis, node) for node in removed):
        raise Blocked(f"would need a copy of the shared weights '{weights.name}'", Cause.LARGER)
    return [f"copied the shared weights '{weights.name}' to remove a BatchNorm"]
