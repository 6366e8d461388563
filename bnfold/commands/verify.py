"""`bnfold verify`: whether two models compute the same."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from bnfold.algebra.precision import PRECISIONS
from bnfold.check.findings import compare, nudged
from bnfold.check.inputs import Feeder
from bnfold.check.judge import Judge
from bnfold.check.probes import DEFAULT_TOLERANCE, Probe, Side
from bnfold.check.runtime import Feeds, Libraries, RunFailed, Runtime
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.errors import BadInput, CheckFailed, CouldNotVerify
from bnfold.files.load import ModelFile, ModelLike, load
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


def check_against(
    file: ModelFile, samples: list[Feeds], expected: list[dict[str, Any]], tolerance: float | None = None
) -> VerifyReport:
    """Compare a model's outputs with what some other program computed."""
    precisions = {name: PRECISIONS.get(np.asarray(array).dtype) for name, array in expected[0].items()}
    defaults = {name: precision.tolerance if precision else DEFAULT_TOLERANCE for name, precision in precisions.items()}
    tolerances = defaults if tolerance is None else dict.fromkeys(defaults, tolerance)
    probes = [Probe(name, name, "output") for name in tolerances]
    try:
        session = Runtime().open(file)
        got = [session.run(sample) for sample in samples]
        findings = compare(probes, samples, expected, got, tolerances)
        if findings.failures and tolerance is None:
            moved = [session.run(sample) for sample in nudged(samples, max(defaults.values()))]
            findings = findings.allowing_for(compare(probes, samples, got, moved, tolerances))
    except CouldNotVerify as failure:
        return VerifyReport("different" if isinstance(failure, RunFailed) else "could not verify", str(failure))
    return findings.report(findings.is_informative)


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise BadInput(f"the tolerance must be a finite number of 0 or more, not {tolerance}")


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
