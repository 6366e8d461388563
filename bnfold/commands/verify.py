"""`bnfold verify`: whether two models compute the same."""

from collections.abc import Iterator

import onnx_ir as ir

from bnfold.check.inputs import Feeder
from bnfold.check.judge import Judge
from bnfold.check.probes import Side
from bnfold.check.reference import check_against as check_against
from bnfold.check.runtime import Libraries, Runtime
from bnfold.check.tolerance import check_tolerance as check_tolerance
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.errors import CheckFailed, CouldNotVerify
from bnfold.files.load import ModelLike, load
from bnfold.graph.analysis import Analysis
from bnfold.graph.interface import fed_inputs, overridable
from bnfold.graph.nodes import computed_names
from bnfold.reports import VerifyReport


def verify(
    original: ModelLike,
    other: ModelLike,
    *,
    tolerance: float | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> VerifyReport:
    """Run both models on the same inputs, with onnxruntime's optimiser off, and compare what they compute."""
    check_tolerance(tolerance)
    first, second = load(original), load(other)
    if reason := next(_interface_differences(first.model, second.model), None):
        return VerifyReport("different", reason)
    try:
        sides = [Side(document.model.graph, Analysis(document.model)) for document in (first, second)]
        feeder = Feeder(*sides[0], input_shapes, inputs, seed)
        judge = Judge(first.file, sides[0], sides[1], feeder, Runtime(tuple(custom_ops)), tolerance)
        file, names = second.file, computed_names(second.model.graph)
        del first, second, sides  # onnxruntime is about to need the memory
        findings = judge.check(file, names)
        return findings.report(is_convincing=findings.is_informative and findings.follows_inputs)
    except (CheckFailed, CouldNotVerify) as failure:
        return VerifyReport.of(failure)


def input_differences(first: ir.Graph, second: ir.Graph) -> Iterator[str]:
    inputs = [{value.name: value for value in fed_inputs(graph)} for graph in (first, second)]
    if inputs[0].keys() != inputs[1].keys():
        yield f"the inputs differ: {list(inputs[0])} against {list(inputs[1])}"
    for name in (name for name in inputs[0] if name in inputs[1]):
        a, b = inputs[0][name], inputs[1][name]
        if a.dtype != b.dtype or (a.shape is not None and b.shape is not None and _sizes(a.shape) != _sizes(b.shape)):
            yield f"the input '{name}' differs: {a.dtype} {a.shape} against {b.dtype} {b.shape}"


def _interface_differences(first: ir.Model, second: ir.Model) -> Iterator[str]:
    """What would break a caller that moves from the first model to the second."""
    yield from input_differences(first.graph, second.graph)
    if lost := {value.name for value in overridable(first)} - {value.name for value in second.graph.inputs}:
        yield f"the inputs differ: only the original lets callers set {sorted(map(str, lost))}"
    names = [list(dict.fromkeys(value.name for value in model.graph.outputs)) for model in (first, second)]
    if names[0] != names[1]:
        yield f"the outputs differ: {names[0]} against {names[1]}"


def _sizes(shape: ir.Shape) -> list[int | None]:
    return [dim if isinstance(dim, int) and dim > 0 else None for dim in shape]
