"""Checking a model against what some other program computed."""

from bnfold.check.compare import Experiment, compare
from bnfold.check.compare.findings import doubt, verdict
from bnfold.check.runtime import Feeds, RunFailed, Runtime, Tensors
from bnfold.check.runtime.pieces import Program
from bnfold.check.tolerance import Tolerances
from bnfold.check.traits import traits_of
from bnfold.errors import CouldNotVerify
from bnfold.files.load import ModelFile, reopen
from bnfold.graph.analysis import Analysis
from bnfold.reports import VerifyReport
from bnfold.reports.verify import Role


def check_against(
    file: ModelFile, samples: list[Feeds], expected: list[Tensors], tolerance: float | None = None
) -> VerifyReport:
    """Compare a model's outputs with `expected`. The other program cannot take noise, so the model takes it."""
    model = reopen(file).model
    tolerances = Tolerances(traits_of(model, Analysis(model)), tolerance)
    roles: dict[str, Role] = dict.fromkeys(expected[0], "output")
    del model  # onnxruntime is about to need the memory
    try:
        got = list(map(Runtime().open(file).run, samples))
        whole = Program(file, Runtime()).piece(roles)
        plain = whole.run(samples) if whole.program.is_random else got  # or chance would pass for rounding
        findings = compare(roles, expected, got, tolerances, Experiment(whole, samples, plain))
    except CouldNotVerify as failure:
        return VerifyReport("different" if isinstance(failure, RunFailed) else "could not verify", str(failure))
    return verdict(findings, samples, doubt(findings, is_strict=False))
