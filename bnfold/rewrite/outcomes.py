"""What became of each BatchNorm, and of each sum of parallel branches that stays."""

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.graph.editing.history import RewriteId
from bnfold.graph.nodes import BATCHNORM, op
from bnfold.graph.ops.maps import check_norm
from bnfold.graph.ops.spelled_out import batchnorm_ending_at
from bnfold.graph.view import ModelView
from bnfold.reports import Outcome
from bnfold.rewrite.driver import Driver
from bnfold.rewrite.passes.fold_maps import FoldMaps
from bnfold.rewrite.passes.merge import MergeBranches

_NAMES_SHOWN = 3


def find_batchnorms(model: ModelView) -> list[list[ir.Node]]:
    """The nodes of each: one, or several if it is spelled out. Raises BadInput for one that no runtime could run."""
    found = []
    for node in model.origins:
        if op(node) == BATCHNORM:
            check_norm(model.analysis, node)
            found.append([node])
        elif (parts := batchnorm_ending_at(model.analysis, node)) and not (found and found[-1][-1] in parts):
            found.append(parts)
    return found


def outcomes_of(batchnorms: list[list[ir.Node]], driver: Driver) -> tuple[Outcome, ...]:
    origins = driver.model.origins
    left = {origins[node].position for node in origins.present(FoldMaps.op_types) if origins[node].name is not None}
    outcomes = []
    for parts in batchnorms:
        name, positions = origins[parts[0]].name or "", [origins[part].position for part in parts]
        obstacles = {p: blocked for p in positions if (blocked := driver.obstacles.get(RewriteId(FoldMaps.name, p)))}
        removals = [driver.removals[position] for position in positions if position in driver.removals]
        if staying := [blocked for position, blocked in obstacles.items() if position in left]:
            outcomes.append(_kept(name, staying[0], spelled_out=len(parts) > 1))
        elif removals:
            action, destinations = removals[-1]
            detail = f"it {obstacles[positions[0]]}" if action == "converted" else _listed(destinations)
            outcomes.append(Outcome(name, action, detail, spelled_out=len(parts) > 1))
    return tuple(outcomes)


def unmerged(driver: Driver) -> tuple[Outcome, ...]:
    origins = (origin for node, origin in driver.model.origins.items() if node.graph is not None)
    names = {RewriteId(MergeBranches.name, origin.position): origin.name for origin in origins if origin.name}
    return tuple(_kept(names[key], blocked) for key, blocked in sorted(driver.obstacles.items()) if key in names)


def _kept(name: str, blocked: Blocked, spelled_out: bool = False) -> Outcome:
    return Outcome(name, "kept", f"it {blocked}", blocked.cause.summary, blocked.cause.advice, spelled_out)


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"into {', '.join(names[:_NAMES_SHOWN])}{more}" if names else "nothing depends on it"
