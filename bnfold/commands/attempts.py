"""Rewriting a model, checking the result, and starting again without the rewrites that fail."""

import gc
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from bnfold.check.baseline import Baseline, Checking
from bnfold.check.rewrites.cut_tensors import CutTensors
from bnfold.check.rewrites.verification import Fault, check
from bnfold.commands.original import Original, census_of
from bnfold.errors import CheckFailed, CouldNotVerify
from bnfold.files.encode import in_memory, in_pieces, length, weight_bytes
from bnfold.files.load import ModelFile, reopen
from bnfold.files.save import Draft
from bnfold.garbage import collector_paused
from bnfold.graph.analysis import Analysis
from bnfold.graph.interface import unlist_weights
from bnfold.reports import FoldReport
from bnfold.rewrite.optimize import Log, optimize
from bnfold.rewrite.options import Options
from bnfold.rewrite.prepare import prepare
from bnfold.text import listing

_log = logging.getLogger("bnfold")

_BISECTING_ROUNDS, _MOST_ROUNDS = 4, 12  # the later rounds leave out every suspect, without looking for the culprit
_OLDEST_OPSET = 7  # that onnxruntime promises to run


@collector_paused()
def rewrite(
    original: Original, options: Options, draft: Draft | None, checking: Checking | None
) -> tuple[FoldReport, ModelFile]:
    """Raises CheckFailed or CouldNotVerify, unless a result passes or `checking` is None."""
    attempt = _Attempt(original, options)
    if checking is None:
        attempt.prepare()
        report, file = attempt.write(attempt.optimize(), draft)
        return _require_all(report, options), file

    baseline = Baseline(original.document, attempt.analysis, checking)
    left_out: list[Fault] = []
    with baseline.running_ahead():
        baseline, notes = _prepare(attempt, baseline, checking)
        job = _Job(original, options, baseline, draft)
        result = job.finish(attempt, left_out)
    for number in range(_MOST_ROUNDS):
        if not result.faults:
            break
        left_out += job.culprits(result.faults, left_out) if number < _BISECTING_ROUNDS else result.faults
        result = job.retry(left_out)

    report = replace(result.report, notes=result.report.notes + notes)
    assert report.verification is not None
    report.verification.require(report)
    if result.faults:
        message = f"could not verify: a rewrite {result.faults[0].reason}"
        raise CouldNotVerify(message, replace(report, verification=None))
    return _require_all(report, options), result.file


@collector_paused()
def dry_run(original: Original, options: Options) -> FoldReport:
    """What `rewrite` would report, with nothing run or written."""
    document = original.document
    bytes_besides_weights = document.file.size - weight_bytes(document.model)
    attempt = _Attempt(original, options)
    attempt.prepare()
    log = attempt.optimize()
    if document.file.data_files:
        size = bytes_besides_weights + weight_bytes(document.model)
    else:
        size = length(in_pieces(document.model, document.extras))
    return _require_all(attempt.report(log, size), options)


class _Attempt:
    """The steps that a document goes through, each of which edits its model in place."""

    def __init__(self, original: Original, options: Options) -> None:
        self.document, self.options, self._before = original.document, options, original.census
        self.notes = [*original.notes, *unlist_weights(self.document.model)]
        self.analysis = Analysis(self.document.model)

    def prepare(self) -> None:
        self.analysis, notes = prepare(self.document.model, self.analysis, self.options, self._fresh_copy)
        self.notes += notes

    def optimize(self, left_out: Sequence[Fault] = ()) -> Log:
        _log.info("folding")
        excluded = {rewrite.id: fault.reason for fault in left_out for rewrite in fault.suspects}
        log = optimize(self.document.model, self.analysis, self.options, excluded)
        self.notes += [*_notes_on(left_out), *log.notes]
        return log

    def write(self, log: Log, draft: Draft | None) -> tuple[FoldReport, ModelFile]:
        _log.info("writing")
        document = self.document
        if draft:
            file = draft.write(document.model, document.extras, external=bool(document.file.data_files))
            return self.report(log, file.size), file
        file = ModelFile("the folded model", in_memory(document.model, document.extras))
        return replace(self.report(log, file.size), model=file.proto()), file

    def report(self, log: Log, size: int) -> FoldReport:
        kept = sum(outcome.action == "kept" for outcome in log.batchnorms)
        before = replace(self._before, batchnorms=len(log.batchnorms), multiplications=log.multiplications_before)
        after = census_of(self.document.model, size)
        after = replace(after, batchnorms=kept, multiplications=log.multiplications_after)
        report = FoldReport(before, after, log.batchnorms, unmerged=log.unmerged, counted_at=log.counted_at)
        return replace(report, notes=tuple(self.notes), **log.counts)  # type: ignore[arg-type]

    def _fresh_copy(self) -> ir.Model:
        model = reopen(self.document.file).model
        unlist_weights(model)
        return model


@dataclass(frozen=True)
class _Result:
    report: FoldReport
    file: ModelFile
    faults: Sequence[Fault]


@dataclass(frozen=True)
class _Job:
    """What all attempts at one model have in common."""

    original: Original
    options: Options
    baseline: Baseline
    draft: Draft | None

    def finish(self, attempt: _Attempt, left_out: Sequence[Fault]) -> _Result:
        """Optimize, write and check a prepared model."""
        cut_tensors = CutTensors(attempt.document.model)
        log = attempt.optimize(left_out)
        report, file = attempt.write(log, self.draft)
        if not left_out:
            _require_all(report, self.options)  # checking can only leave more BatchNorms, so fail before it
        _log.info("running both models")
        verification, faults = check(self.baseline, file, log.rewrites, cut_tensors)
        return _Result(replace(report, verification=verification), file, [each for each in faults if each.suspects])

    def retry(self, left_out: Sequence[Fault]) -> _Result:
        gc.collect()  # the collector is paused, and earlier attempts hold their weights in reference cycles
        attempt = _Attempt(replace(self.original, document=reopen(self.original.document.file)), self.options)
        attempt.prepare()
        return self.finish(attempt, left_out)

    def culprits(self, faults: Sequence[Fault], left_out: Sequence[Fault]) -> list[Fault]:
        """Reduce each fault to one suspect: the first whose absence, with that of those before it, mends the fault.

        All faults are bisected at once, since each try rewrites and checks the whole model.
        """
        certain = [fault for fault in faults if fault.blames_all]
        searched = [fault for fault in faults if not fault.blames_all]
        spans = [range(len(fault.suspects)) for fault in searched]
        while any(len(span) > 1 for span in spans):
            middles = [span.start + max(len(span) // 2, 1) for span in spans]
            halves = [Fault("is a suspect", f.suspects[:middle]) for f, middle in zip(searched, middles, strict=True)]
            remaining = self.retry([*left_out, *certain, *halves]).faults
            suspected = {rewrite.id for fault in remaining if not fault.blames_all for rewrite in fault.suspects}
            for index, (fault, span, middle) in enumerate(zip(searched, spans, middles, strict=True)):
                persists = any(rewrite.id in suspected for rewrite in fault.suspects[middle : span.stop])
                spans[index] = range(middle, span.stop) if persists else range(span.start, middle)
        return [Fault(f.reason, [f.suspects[span.start]]) for f, span in zip(searched, spans, strict=True)] + certain


def _prepare(attempt: _Attempt, baseline: Baseline, checking: Checking) -> tuple[Baseline, tuple[str, ...]]:
    """The baseline stays, unless onnxruntime can load only the original's conversion to a later opset."""
    document, opset = attempt.document, attempt.analysis.opset
    attempt.prepare()
    if not opset < _OLDEST_OPSET <= attempt.analysis.opset or checking.runtime.loads(document.file):
        return baseline, ()
    file = ModelFile(document.file.name, in_memory(document.model, document.extras))
    note = f"onnxruntime cannot load opset {opset}, so the rewrites are verified, but the change of opset is not"
    return Baseline(replace(document, file=file), attempt.analysis, checking), (note,)


def _require_all(report: FoldReport, options: Options) -> FoldReport:
    if options.require_all and (missed := report.missed_by_require_all):
        raise CheckFailed(f"--require-all: {len(missed)} of {report.before.batchnorms} BatchNorms stay", report)
    return report


def _notes_on(left_out: Sequence[Fault]) -> list[str]:
    by_reason = defaultdict[str, dict[str, None]](dict)
    for fault in left_out:
        by_reason[fault.reason].update(dict.fromkeys(rewrite.description for rewrite in fault.suspects))
    return [f"left out {listing(list(names), 1)}, as it {reason}" for reason, names in by_reason.items()]
