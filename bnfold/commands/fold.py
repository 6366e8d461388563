"""`bnfold fold` and `bnfold inspect`: rewrite, verify, and only then deliver."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from bnfold.check.baseline import Checking
from bnfold.check.runtime import Libraries, Runtime
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.commands.attempts import dry_run, rewrite
from bnfold.commands.batch import Models, Output, PathLike, for_each
from bnfold.commands.bench import measure
from bnfold.commands.original import read_original
from bnfold.commands.timing.providers import ProviderRuntime
from bnfold.commands.timing.race import check_min_speedup, require_speedup
from bnfold.errors import CouldNotVerify, owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite
from bnfold.files.load import ModelLike, reopen
from bnfold.files.provenance import recording
from bnfold.files.save import drafting
from bnfold.garbage import collector_paused
from bnfold.reports import BatchReport, FoldReport
from bnfold.rewrite.options import Options, takes_options


@overload
def fold(model: ModelLike, output: Output = None, **options: Any) -> FoldReport: ...
@overload
def fold(model: Iterable[PathLike], output: Output = None, **options: Any) -> BatchReport: ...
@takes_options
@owns_its_faults
def fold(
    model: Models,
    output: Output = None,
    *,
    options: Options,
    verify: bool = True,
    bench: bool = False,
    min_speedup: float | None = None,
    tolerance: float | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> FoldReport | BatchReport:
    """Fold a model into the file `output`, or else into the report's `model`. A list or a folder gives a BatchReport.

    Raises a BnfoldError, and writes nothing, if the result is not verified or a gate fails.
    """
    check_min_speedup(min_speedup)
    checking = Checking(tolerance, input_shapes, inputs, seed, runtime := Runtime(tuple(custom_ops)))

    @collector_paused()
    def fold_one(model: ModelLike, target: Path | None) -> FoldReport:
        with recording() as provenance, ExitStack() as stack:
            try:
                original = read_original(provenance, model, options, checking if verify else None)
                source = original.document.file
                refuse_to_overwrite(target, *source.data_files, inputs, *runtime.custom_ops)
                draft = stack.enter_context(drafting(target)) if target else None
                report, file = rewrite(original, options, draft, checking if verify else None)
            except CouldNotVerify as failure:
                raise CouldNotVerify(f"{failure}. To fold without a check, pass --no-verify", failure.report) from None
            report = provenance.stamp(report)
            if bench or min_speedup is not None:
                one_thread = ProviderRuntime(runtime.custom_ops, threads=1)
                timed = measure(reopen(source), file, one_thread, input_shapes, inputs, seed, min_speedup=min_speedup)
                report = replace(report, bench=timed)
                require_speedup(timed.optimiser_on, min_speedup, replace(report, model=None))
            if not draft:
                return report
            return replace(report, output=target, notes=report.notes + draft.publish(), written=draft.digests())

    return for_each(model, output, fold_one)


@overload
def inspect(model: ModelLike, **options: Any) -> FoldReport: ...
@overload
def inspect(model: Iterable[PathLike], **options: Any) -> BatchReport: ...
@takes_options
@owns_its_faults
def inspect(model: Models, *, options: Options) -> FoldReport | BatchReport:
    """Say what `fold` would do, without running or writing anything."""

    def inspect_one(model: ModelLike, _target: Path | None) -> FoldReport:
        with recording() as provenance:
            return provenance.stamp(dry_run(read_original(provenance, model, options), options))

    return for_each(model, None, inspect_one)
