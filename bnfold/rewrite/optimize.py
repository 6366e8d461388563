"""All the rewrites of one model, and the account of them for the report."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.algebra.precision import BUFFER_SIZE
from bnfold.graph.analysis import Analysis
from bnfold.graph.cost import count_multiplications, nominal_shapes
from bnfold.graph.editing.editor import Editor
from bnfold.graph.editing.history import Rewrite, RewriteId
from bnfold.graph.interface import relist_weights
from bnfold.graph.ops.batchnorm import find_batchnorms
from bnfold.graph.view import ModelView
from bnfold.reports import Outcome, Shapes
from bnfold.rewrite.driver import Driver
from bnfold.rewrite.options import Options
from bnfold.rewrite.passes.base import Context
from bnfold.rewrite.passes.fold.affine import FoldAffine
from bnfold.rewrite.passes.merge.layers import MergeBranches
from bnfold.rewrite.pipeline import skipped_passes, stages

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Log:
    rewrites: tuple[Rewrite, ...]
    batchnorms: tuple[Outcome, ...]
    unmerged: tuple[Outcome, ...]
    counts: Mapping[str, int]  # by the name of the report's field
    notes: tuple[str, ...]
    multiplications_before: int | None
    multiplications_after: int | None
    counted_at: Shapes


def optimize(model: ir.Model, analysis: Analysis, options: Options, excluded: Mapping[RewriteId, str]) -> Log:
    """Rewrite a model in place. `excluded` names the rewrites to leave out, each with what was wrong with it."""
    editor = Editor(model, analysis)
    origins = editor.origins
    kept = {origin.position: options.keeping(origin.name or "") for origin in origins.values() if options.keep}
    unused = set(options.keep).difference(*kept.values())
    view = ModelView(analysis, origins, spared={position for position, patterns in kept.items() if patterns})
    driver = Driver(Context(view, options), editor, skipped_passes(options), excluded)
    with np.errstate(all="ignore"):  # results that are not finite are caught where they matter
        np.setbufsize(BUFFER_SIZE)  # until the block ends
        batchnorms, before = find_batchnorms(analysis, origins), count_multiplications(model, analysis)
        for passes in stages(options):
            driver.run(passes)
    if options.tidy:
        editor.store_constants(view.is_spared)
        editor.name_nodes(view.is_spared)
    editor.finish()
    log = Log(
        tuple(driver.rewrites),
        _outcomes(batchnorms, driver),
        () if MergeBranches.name in driver.skipped else _unmerged(driver),
        driver.counts,
        (*driver.notes, *(f"--keep '{pattern}' matches no node" for pattern in options.keep if pattern in unused)),
        before,
        count_multiplications(model, analysis),
        {str(value.name): shape for value, shape in nominal_shapes(model, analysis).items()},
    )
    relist_weights(model)
    return log


def _outcomes(batchnorms: list[list[ir.Node]], driver: Driver) -> tuple[Outcome, ...]:
    """Where each BatchNorm went, or why it stays."""
    origins, blocked_at = driver.origins, driver.obstacles[FoldAffine.name]
    left = {origins[node].position for node in origins.present(FoldAffine.op_types) if origins[node].name is not None}
    outcomes = []
    for parts in batchnorms:
        name, positions = origins[parts[0]].name or "", [origins[part].position for part in parts]
        obstacles = {position: blocked_at[position] for position in positions if position in blocked_at}
        removals = [driver.removals[position] for position in positions if position in driver.removals]
        if staying := [blocked for position, blocked in obstacles.items() if position in left]:
            outcomes.append(_kept(name, staying[0], spelled_out=len(parts) > 1))
        elif removals:
            action, destinations = removals[-1]
            detail = f"it {obstacles[positions[0]]}" if action == "converted" else _listed(destinations)
            outcomes.append(Outcome(name, action, detail, spelled_out=len(parts) > 1))
    return tuple(outcomes)


def _unmerged(driver: Driver) -> tuple[Outcome, ...]:
    """Why each sum of parallel branches stays."""
    origins = (origin for node, origin in driver.origins.items() if node.graph is not None)
    names = {origin.position: origin.name for origin in origins if origin.name}
    obstacles = sorted(driver.obstacles.get(MergeBranches.name, {}).items())
    return tuple(_kept(names[position], blocked) for position, blocked in obstacles if position in names)


def _kept(name: str, blocked: Blocked, spelled_out: bool = False) -> Outcome:
    return Outcome(name, "kept", f"it {blocked}", blocked.cause.summary, blocked.cause.advice, spelled_out)


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"into {', '.join(names[:_NAMES_SHOWN])}{more}" if names else "nothing depends on it"
