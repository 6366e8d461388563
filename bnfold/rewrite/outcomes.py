"""What became of each BatchNorm, and of each sum of parallel branches that stays."""

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.graph.history import RewriteId
from bnfold.graph.nodes import BATCHNORM, op
from bnfold.graph.ops.maps import check_norm
from bnfold.graph.view import ModelView
from bnfold.reports import Outcome
from bnfold.rewrite.loop import Driver
from bnfold.rewrite.passes.fold_maps import FoldMaps
from bnfold.rewrite.passes.merge import MergeBranches

_NAMES_SHOWN = 3


def find_batchnorms(model: ModelView) -> list[ir.Node]:
    """Raises BadInput for one that no runtime could run."""
    nodes = [node for node in model.origins if op(node) == BATCHNORM]
    for node in nodes:
        check_norm(model.analysis, node)
    return nodes


def outcomes_of(batchnorms: list[ir.Node], driver: Driver) -> tuple[Outcome, ...]:
    origins = driver.model.origins
    left = {origin.position for node, origin in origins.items() if op(node) == BATCHNORM and node.graph is not None}
    outcomes = []
    for _, position, name in map(origins.__getitem__, batchnorms):
        if position in left:
            outcomes.append(_kept(name, driver.obstacles[RewriteId(FoldMaps.name, position)]))
        else:
            action, destinations = driver.removals[position]
            outcomes.append(Outcome(name or "", action, _listed(destinations)))
    return tuple(outcomes)


def unmerged(driver: Driver) -> tuple[Outcome, ...]:
    origins = (origin for node, origin in driver.model.origins.items() if node.graph is not None)
    names = {RewriteId(MergeBranches.name, origin.position): origin.name for origin in origins if origin.name}
    return tuple(_kept(names[key], blocked) for key, blocked in sorted(driver.obstacles.items()) if key in names)


def _kept(name: str | None, blocked: Blocked) -> Outcome:
    return Outcome(name or "", "kept", f"it {blocked}", blocked.cause.summary, blocked.cause.advice)


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"into {', '.join(names[:_NAMES_SHOWN])}{more}" if names else "nothing depends on it"
