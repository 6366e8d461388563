"""All the rewrites of one model, and the account of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.cost import Cost, cost_of, nominal_shapes
from bnfold.graph.editing.editor import Editor
from bnfold.graph.editing.history import Rewrite, RewriteId
from bnfold.graph.editing.notes import derive_notes
from bnfold.graph.editing.origins import Origins
from bnfold.graph.interface import relist_weights
from bnfold.graph.view import ModelView
from bnfold.reports import Outcome, Shapes
from bnfold.rewrite.driver import Driver
from bnfold.rewrite.options import Options
from bnfold.rewrite.outcomes import find_batchnorms, outcomes_of, unmerged
from bnfold.rewrite.pipeline import stages


@dataclass(frozen=True)
class Log:
    rewrites: tuple[Rewrite, ...]
    batchnorms: tuple[Outcome, ...]
    unmerged: tuple[Outcome, ...]
    counts: Mapping[str, int]  # by the name of the report's field
    notes: tuple[str, ...]
    before: Cost
    after: Cost
    counted_at: Shapes


def optimize(model: ir.Model, analysis: Analysis, options: Options, excluded: Mapping[RewriteId, str]) -> Log:
    """Rewrite a model in place. `excluded` names the rewrites to leave out, each with what was wrong with it."""
    origins = Origins(model)
    kept = {origin.position: options.keeping(origin.name or "") for origin in origins.values() if options.keep}
    unused = set(options.keep).difference(*kept.values())
    view = ModelView(analysis, origins, spared={position for position, patterns in kept.items() if patterns})
    driver = Driver(view, Editor(model, analysis, origins), options, excluded)
    with np.errstate(all="ignore"):  # results that are not finite are caught where they matter
        batchnorms, before = find_batchnorms(view), cost_of(model, analysis)
        for passes in stages(options):
            driver.run(passes)
    driver.editor.finish()
    derive_notes(model, analysis)
    log = Log(
        tuple(driver.rewrites),
        outcomes_of(batchnorms, driver),
        unmerged(driver),
        driver.counts,
        (*driver.notes, *(f"--keep '{pattern}' matches no node" for pattern in options.keep if pattern in unused)),
        before,
        cost_of(model, analysis),
        {str(value.name): shape for value, shape in nominal_shapes(model, analysis).items()},
    )
    relist_weights(model)
    return log
