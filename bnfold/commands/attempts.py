"""Rewriting a model, checking the result, and starting again without the rewrites that fail."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from bnfold.check.baseline import Baseline
from bnfold.check.baseline import Checking as Checking
from bnfold.check.rewrites import check
from bnfold.check.rewrites.blame import Fault, narrowed
from bnfold.check.rewrites.boundaries import Boundaries
from bnfold.commands.summary import summarize
from bnfold.errors import CheckFailed, CouldNotVerify
from bnfold.files.encode import in_memory, in_pieces, length, weight_bytes
from bnfold.files.load import Document, ModelFile, reopen
from bnfold.files.save import Draft
from bnfold.garbage import collector_paused
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.history import Rewrite
from bnfold.graph.interface import unlist_weights
from bnfold.graph.nodes import all_nodes
from bnfold.reports import FoldReport
from bnfold.rewrite.optimize import Log, optimize
from bnfold.rewrite.options import Options
from bnfold.rewrite.prepare import prepare

_log = logging.getLogger("bnfold")

_CAREFUL_ROUNDS, _MOST_ROUNDS = 4, 12  # after the careful ones, every suspect is left out
_OLDEST_OPSET = 7  # that onnxruntime promises to run


@dataclass(frozen=True)
class _Checked:
    report: FoldReport
    file: ModelFile
    faults: Sequence[Fault]


class _Attempt:
    """The steps that a document goes through, each of which edits its model in place."""

    @collector_paused()
    def __init__(self, document: Document, options: Options) -> None:
        self.document, self.options, self.notes = document, options, []
        self._nodes_before = _count_nodes(document.model)
        if unlisted := unlist_weights(document.model):
            self.notes.append(
                f"took {unlisted} weights off the list of inputs, so that runtimes treat them as constant"
            )
        self.analysis = Analysis(document.model)

    @collector_paused()
    def prepare(self) -> None:
        def copy() -> ir.Model:
            unlist_weights(model := reopen(self.document.file).model)
            return model

        self.analysis, notes = prepare(self.document.model, self.analysis, self.options, copy)
        self.notes += notes

    @collector_paused()
    def optimize(self, left_out: Sequence[Fault] = ()) -> Log:
        _log.info("folding")
        excluded = {rewrite.id: fault.reason for fault in left_out for rewrite in fault.suspects}
        log = optimize(self.document.model, self.analysis, self.options, excluded)
        self.notes += [*_notes_on(left_out), *log.notes]
        return log

    @collector_paused()
    def write(self, log: Log, draft: Draft | None) -> tuple[FoldReport, ModelFile]:
        _log.info("writing")
        document = self.document
        if draft:
            file = draft.write(document.model, document.extras, external=bool(document.file.data_files))
            return self.report(log, file.size), file
        file = ModelFile("the folded model", in_memory(document.model, document.extras))
        return replace(self.report(log, file.size), model=file.proto()), file

    def report(self, log: Log, size: int) -> FoldReport:
        nodes = (self._nodes_before, _count_nodes(self.document.model))
        return summarize(log, nodes, (self.document.file.size, size), self.notes)


def rewrite(
    document: Document, options: Options, draft: Draft | None, checking: Checking | None
) -> tuple[FoldReport, ModelFile]:
    """Raises CheckFailed or CouldNotVerify, unless a result passes or `checking` is None."""
    attempt = _Attempt(document, options)
    if checking is None:
        attempt.prepare()
        report, file = attempt.write(attempt.optimize(), draft)
        return _gated(report, options), file
    baseline, notes = _prepare_with_baseline(attempt, checking)

    def again(left_out: Sequence[Fault]) -> _Checked:
        (attempt := _Attempt(reopen(document.file), options)).prepare()
        return _checked(attempt, left_out, baseline, draft)

    def faults_without(rewrites: list[Rewrite]) -> Sequence[Fault]:
        return again([*left_out, Fault("is a suspect", rewrites)]).faults

    left_out: list[Fault] = []
    result = _checked(attempt, left_out, baseline, draft)
    for number in range(_MOST_ROUNDS):
        if not (faults := [fault for fault in result.faults if fault.suspects]):
            break
        if number < _CAREFUL_ROUNDS:
            faults = narrowed(faults, faults_without)
        left_out += faults
        result = again(left_out)
    report = replace(result.report, notes=result.report.notes + notes)
    assert report.verification is not None
    report.verification.require(report)
    if faults := [fault for fault in result.faults if fault.suspects]:
        raise CouldNotVerify(f"could not verify: a rewrite {faults[0].reason}", replace(report, verification=None))
    return _gated(report, options), result.file


@collector_paused()
def _checked(attempt: _Attempt, left_out: Sequence[Fault], baseline: Baseline, draft: Draft | None) -> _Checked:
    boundaries = Boundaries(attempt.document.model)
    log = attempt.optimize(left_out)
    report, file = attempt.write(log, draft)
    if not left_out:
        _gated(report, attempt.options)  # no need to wait for the check
    _log.info("running both models")
    result = check(baseline, file, log.rewrites, boundaries)
    return _Checked(replace(report, verification=result.report), file, result.faults)


def dry_run(document: Document, options: Options) -> FoldReport:
    """What `rewrite` would report, with nothing run or written."""
    besides_weights = document.file.size - weight_bytes(document.model)
    (attempt := _Attempt(document, options)).prepare()
    log = attempt.optimize()
    if document.file.data_files:
        return _gated(attempt.report(log, besides_weights + weight_bytes(document.model)), options)
    return _gated(attempt.report(log, length(in_pieces(document.model, document.extras))), options)


@collector_paused()
def _prepare_with_baseline(attempt: _Attempt, checking: Checking) -> tuple[Baseline, tuple[str, ...]]:
    """The baseline is the original, unless onnxruntime can load only its conversion to a later opset."""
    document, opset = attempt.document, attempt.analysis.opset
    baseline = Baseline(document, attempt.analysis, checking)
    attempt.prepare()
    if not opset < _OLDEST_OPSET <= attempt.analysis.opset or checking.runtime.loads(document.file):
        return baseline, ()
    file = ModelFile(document.file.name, in_memory(document.model, document.extras))
    note = f"onnxruntime cannot load opset {opset}, so the rewrites are verified, but the change of opset is not"
    return Baseline(replace(document, file=file), attempt.analysis, checking), (note,)


def _gated(report: FoldReport, options: Options) -> FoldReport:
    if options.require_all and (missed := report.missed_by_require_all):
        raise CheckFailed(f"--require-all: {len(missed)} of {report.before.batchnorms} BatchNorms stay", report)
    return report


def _notes_on(left_out: Sequence[Fault]) -> list[str]:
    by_reason = defaultdict[str, dict[str, None]](dict)
    for fault in left_out:
        by_reason[fault.reason].update(dict.fromkeys(rewrite.description for rewrite in fault.suspects))
    return [
        f"left out {first}{f' and {len(more)} more' if more else ''}, as it {reason}"
        for reason, (first, *more) in ((reason, names) for reason, names in by_reason.items() if names)
    ]


def _count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in all_nodes(model))
