"""One try at rewriting a model, and what its check says about each rewrite."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from bnfold.check.boundaries import Boundaries
from bnfold.check.findings import Findings
from bnfold.check.inputs import Feeder
from bnfold.check.judge import Judge
from bnfold.check.probes import Side
from bnfold.check.runtime import Runtime
from bnfold.check.tolerance import check_tolerance
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.commands.summary import summarise
from bnfold.errors import CheckFailed, CouldNotVerify
from bnfold.files.encode import in_memory, in_pieces, length, weight_bytes
from bnfold.files.load import Document, ModelFile, reopen
from bnfold.files.save import Draft
from bnfold.garbage import collector_paused
from bnfold.graph.analysis import Analysis
from bnfold.graph.history import Rewrite, RewriteId
from bnfold.graph.interface import unlist_weights
from bnfold.graph.nodes import all_nodes, computed_names
from bnfold.reports import FoldReport, VerifyReport
from bnfold.rewrite.driver import optimise
from bnfold.rewrite.options import Options
from bnfold.rewrite.prepare import prepare

_log = logging.getLogger("bnfold")

_MOST_ROUNDS = 8

LeftOut = dict[RewriteId, tuple[str, str]]  # by the position of its seed, a rewrite and what was wrong with it


@dataclass(frozen=True)
class Checking:
    """How the user wants a result checked."""

    tolerance: float | None
    input_shapes: ShapesLike
    inputs: ArraysLike
    seed: int
    runtime: Runtime

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)

    def make_judge(self, document: Document, analysis: Analysis) -> Judge:
        side = Side(document.model.graph, analysis)
        feeder = Feeder(*side, self.input_shapes, self.inputs, self.seed)
        return Judge(document.file, side, side, feeder, self.runtime, self.tolerance)


class Attempt:
    """Edits the document's model as it is made."""

    @collector_paused()
    def __init__(
        self,
        document: Document,
        options: Options,
        left_out: LeftOut,
        make_judge: Callable[[Document, Analysis], Judge] | None = None,
    ) -> None:
        self.document, model = document, document.model
        self._notes = [f"left out {rewrite}, as it {fault}" for rewrite, fault in left_out.values()]
        self._nodes_before = sum(1 for _ in all_nodes(model))
        if unlisted := unlist_weights(model):
            self._notes.append(
                f"took {unlisted} weights off the list of inputs, so that runtimes treat them as constant"
            )
        analysis, original_names = Analysis(model), computed_names(model.graph)
        self._judge = make_judge and make_judge(document, analysis)
        analysis, notes = prepare(model, analysis, options, lambda: _unlisted(reopen(document.file).model))
        self._boundaries = make_judge and Boundaries(model)
        self._log = optimise(model, analysis, options, {key: fault for key, (_, fault) in left_out.items()})
        self._notes += [*notes, *self._log.notes]
        self.rewrites = self._log.rewrites
        names = computed_names(model.graph)
        self._shared, renamed = names & original_names, names - original_names
        self._checked = self._boundaries.of(self.rewrites, self._shared) if self._boundaries else []
        # onnxruntime computes float16 in float32 on a CPU, so an overflow shows only in a tensor that is fetched.
        self._watched = {
            value.name: rewrite
            for rewrite in self.rewrites
            for value in rewrite.rescaled
            if value.name and value.name in renamed and analysis.info(value).dtype == ir.DataType.FLOAT16
        }

    def report(self, size: int) -> FoldReport:
        nodes = (self._nodes_before, sum(1 for _ in all_nodes(self.document.model)))
        return summarise(self._log, nodes, (self.document.file.size, size), self._notes)

    def check(self, file: ModelFile) -> Findings:
        assert self._judge
        return self._judge.check(file, self._shared, self._checked, [*self._watched])

    def blame(self, findings: Findings) -> LeftOut:
        """The rewrites to leave out next: one for each tensor that differs, or else all that could not be checked."""
        blamed = LeftOut()
        for culprit in findings.culprits:
            fault = f"failed its check at '{culprit.tensor}', with an error of {culprit.error:.1e}"
            if culprit.passed:
                fault = "rounds the most, and all the rewrites together exceeded the tolerance"
            blamed |= {rewrite.id: (rewrite.description, fault) for rewrite in self._suspects(culprit.tensor)[:1]}
        for name in () if findings.failures else sorted(findings.blank.intersection(self._checked)):
            fault = f"could not be checked: '{name}' was NaN or empty, so give --inputs"
            blamed |= {rewrite.id: (rewrite.description, fault) for rewrite in self._suspects(name)}
        return blamed

    def _suspects(self, tensor: str) -> list[Rewrite]:
        assert self._boundaries
        if tensor in self._watched:
            return [self._watched[tensor]]
        return self._boundaries.suspects(tensor, self.rewrites, self._shared)


def _unlisted(model: ir.Model) -> ir.Model:
    unlist_weights(model)
    return model


def rewrite(
    document: Document,
    options: Options,
    draft: Draft | None,
    checking: Checking | None,
) -> tuple[FoldReport, ModelFile]:
    """Start again from the original, leaving out rewrites that fail their check, until the rest pass."""
    make_judge = checking and checking.make_judge
    left_out, first_failure = LeftOut(), None
    for _ in range(_MOST_ROUNDS):
        _log.info("folding")
        attempt = Attempt(reopen(document.file) if left_out else document, options, left_out, make_judge)
        report, file = _write(attempt, draft)
        if options.require_all and report.kept:
            raise CheckFailed(
                f"--require-all: {len(report.kept)} of {report.before.batchnorms} BatchNorms stay", report
            )
        if not make_judge:
            return report, file
        try:
            findings = attempt.check(file)
        except (CheckFailed, CouldNotVerify) as failure:
            verdict = VerifyReport.of(failure)
            raise verdict.failure(replace(report, verification=verdict)) from None
        verdict = findings.report(is_convincing=findings.is_informative or not attempt.rewrites)
        report = replace(report, verification=verdict)
        blamed = {} if verdict.verdict == "could not verify" else attempt.blame(findings)
        if verdict and not blamed:
            return report, file
        first_failure = first_failure or (None if verdict else report)
        if not blamed:
            break
        left_out |= blamed
    report = first_failure or report
    assert report.verification is not None
    report.verification.require(report)
    raise CouldNotVerify("could not verify: too many tensors are NaN or empty; give real data with --inputs", report)


@collector_paused()
def _write(attempt: Attempt, draft: Draft | None) -> tuple[FoldReport, ModelFile]:
    _log.info("writing")
    document = attempt.document
    if draft:
        file = draft.write(document.model, document.extras, external=bool(document.file.data_files))
        return attempt.report(file.size), file
    proto = in_memory(document.model, document.extras)
    file = ModelFile("the folded model", proto.SerializeToString())
    return replace(attempt.report(file.size), model=proto), file


def dry_run(document: Document, options: Options) -> FoldReport:
    """What `rewrite` would report, with nothing run or written."""
    besides_weights = document.file.size - weight_bytes(document.model)
    attempt = Attempt(document, options, {})
    if document.file.data_files:
        return attempt.report(besides_weights + weight_bytes(document.model))
    return attempt.report(length(in_pieces(document.model, document.extras)))
