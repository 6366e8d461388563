"""`bnfold fold` and `bnfold inspect`: rewrite, verify, and only then deliver."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from bnfold.attempt import Attempt, LeftOut, gains_from_inlining
from bnfold.check.given import ArraysLike, ShapesLike
from bnfold.check.inputs import Feeder
from bnfold.check.judge import Judge
from bnfold.check.probes import Side
from bnfold.check.runtime import Libraries, Runtime
from bnfold.collector import collector_paused
from bnfold.errors import BadInput, CheckFailed, CouldNotVerify
from bnfold.graph.encoding import in_memory, in_pieces, length, weight_bytes
from bnfold.graph.facts import Facts
from bnfold.graph.loading import Document, ModelFile, ModelLike, load, reopen
from bnfold.graph.saving import Draft, drafting
from bnfold.reports import FoldReport, VerifyReport
from bnfold.rewrite.engine import Options
from bnfold.timing import measure
from bnfold.verification import check_tolerance

_log = logging.getLogger("bnfold")

_MOST_ROUNDS = 8


def fold(
    model: ModelLike,
    output: str | os.PathLike[str] | None = None,
    *,
    verify: bool = True,
    merge: bool = True,
    adjacent_only: bool = False,
    keep: str | Iterable[str] = (),
    require_all: bool = False,
    bench: bool = False,
    tolerance: float | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> FoldReport:
    """Fold a model into the file `output`, or else into the report's `model`.

    Raises a BnfoldError, and writes nothing, if the result is not verified or a gate fails.
    """
    check_tolerance(tolerance)
    document, runtime = _open(model), Runtime(tuple(custom_ops))
    source, target = document.file, None if output is None else Path(output)
    if target and target.resolve() in source.data_files:
        raise BadInput(f"cannot write {target}: it holds the weights of {source.name}")
    if target and isinstance(inputs, str | os.PathLike) and target.resolve() == Path(inputs).resolve():
        raise BadInput(f"cannot write {target}: it holds the inputs")

    def make_judge(document: Document, facts: Facts) -> Judge:
        side = Side(document.model.graph, facts)
        feeder = Feeder(*side, input_shapes, inputs, seed)
        return Judge(document.file, side, side, feeder, runtime, tolerance)

    with drafting(target) if target else nullcontext() as draft:
        try:
            report, file = _rewrite(
                document, Options.of(merge, adjacent_only, keep), draft, make_judge if verify else None, require_all
            )
        except CouldNotVerify as failure:
            raise CouldNotVerify(f"{failure}. To fold without a check, pass --no-verify", failure.report) from None
        if bench:
            report = replace(
                report, bench=measure(reopen(source), file, replace(runtime, threads=1), input_shapes, inputs, seed)
            )
        notes = draft.publish() if draft else ()
    return replace(report, output=target, notes=report.notes + notes)


def inspect(
    model: ModelLike, *, merge: bool = True, adjacent_only: bool = False, keep: str | Iterable[str] = ()
) -> FoldReport:
    """Say what `fold` would do, without running or writing anything."""
    document, options = _open(model), Options.of(merge, adjacent_only, keep)
    besides_weights = document.file.size - weight_bytes(document.model)
    attempt = Attempt(document, options, {}, inline=gains_from_inlining(document, options))
    if document.file.data_files:
        return attempt.report(besides_weights + weight_bytes(document.model))
    return attempt.report(length(in_pieces(document.model, document.extras)))


def _open(model: ModelLike) -> Document:
    _log.info("reading the model")
    document = load(model)
    if document.extras.training_info:
        raise BadInput(f"{document.file.name} has training graphs, which a fold would break; export it for inference")
    return document


def _rewrite(
    document: Document,
    options: Options,
    draft: Draft | None,
    make_judge: Callable[[Document, Facts], Judge] | None,
    require_all: bool,
) -> tuple[FoldReport, ModelFile]:
    """Start again from the original, leaving out rewrites that fail their check, until the rest pass."""
    inline, left_out, first_failure = gains_from_inlining(document, options), LeftOut(), None
    for _ in range(_MOST_ROUNDS):
        _log.info("folding")
        attempt = Attempt(reopen(document.file) if left_out else document, options, left_out, make_judge, inline)
        report, file = _write(attempt, draft)
        if require_all and report.kept:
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
