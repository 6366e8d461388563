"""Changes to a whole model's form, made before any rewrite."""

from collections.abc import Callable
from itertools import chain

import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM, all_nodes, name_of
from bnfold.graph.preparing.functions import count_expanded, inline_functions
from bnfold.graph.preparing.opsets import convert_opset
from bnfold.rewrite.optimize import optimize
from bnfold.rewrite.options import Options


def prepare(
    model: ir.Model, analysis: Analysis, options: Options, copy: Callable[[], ir.Model]
) -> tuple[Analysis, list[str]]:
    """Change the model in place, and return its analysis and notes for the user. `copy` gives it anew, as it is now."""
    if options.opset is not None and options.opset != analysis.opset:
        return _converted(model, analysis, options.opset)
    if not _gains_from_inlining(model, options, copy):
        return analysis, []
    inline_functions(model)
    return Analysis(model), ["inlined the model's functions, as BatchNorms fold across their borders"]


def _converted(model: ir.Model, analysis: Analysis, opset: int) -> tuple[Analysis, list[str]]:
    notes = [f"converted the model from opset {analysis.opset} to {opset}"]
    if model.functions:
        inline_functions(model)
        analysis, notes = Analysis(model), [*notes, "inlined the model's functions, which onnx cannot convert"]
    convert_opset(model, analysis, opset)
    return Analysis(model), notes


def _gains_from_inlining(model: ir.Model, options: Options, copy: Callable[[], ir.Model]) -> bool:
    """Functions are kept, unless more BatchNorms fold without them."""

    def left(inline: bool) -> int:
        trial = copy()
        if inline:
            inline_functions(trial)
        optimize(trial, Analysis(trial), options, {})
        return count_expanded(trial)[BATCHNORM]

    if not model.functions:
        return False
    calls = [node for node in all_nodes(model) if node.op_identifier() in model.functions]
    bodies = (function.all_nodes() for function in model.functions.values())
    if any(options.keeping(name_of(node)) for node in chain(calls, *bodies)):
        return False  # inlining would remove or rename them
    return bool(count_expanded(model)[BATCHNORM] and (kept := left(False)) and left(True) < kept)
