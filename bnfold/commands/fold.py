"""`bnfold fold` and `bnfold inspect`: rewrite, verify, and only then deliver."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from bnfold.check.baseline import Checking
from bnfold.check.runtime import Libraries, Runtime
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.commands.attempts import dry_run, rewrite
from bnfold.commands.batch import Models, Output, PathLike, for_each
from bnfold.commands.bench import measure
from bnfold.commands.preprocessing import Preprocessed, preprocessed
from bnfold.commands.timing.providers import ProviderRuntime
from bnfold.errors import BadInput, CouldNotVerify, owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite
from bnfold.files.load import ModelLike, load, reopen
from bnfold.files.repairs import runnable
from bnfold.files.save import drafting
from bnfold.reports import BatchReport, FoldReport
from bnfold.rewrite.options import Options, takes_options

_log = logging.getLogger("bnfold")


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
    verify: bool = True,
    options: Options,
    bench: bool = False,
    tolerance: float | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> FoldReport | BatchReport:
    """Fold a model into the file `output`, or else into the report's `model`. A list or a folder gives a BatchReport.

    Raises a BnfoldError, and writes nothing, if the result is not verified or a gate fails.
    """
    checking = Checking(tolerance, input_shapes, inputs, seed, runtime := Runtime(tuple(custom_ops)))

    def fold_one(model: ModelLike, target: Path | None) -> FoldReport:
        given = _open(model, options)
        source = given.document.file
        refuse_to_overwrite(target, *source.data_files, inputs, *runtime.custom_ops)
        with drafting(target) if target else nullcontext() as draft:
            try:
                report, file = rewrite(given.document, options, draft, checking if verify else None)
            except CouldNotVerify as failure:
                raise CouldNotVerify(f"{failure}. To fold without a check, pass --no-verify", failure.report) from None
            if bench:
                one_thread = ProviderRuntime(runtime.custom_ops, threads=1)
                report = replace(report, bench=measure(reopen(source), file, one_thread, input_shapes, inputs, seed))
            notes = draft.publish() if draft else ()
        return replace(given.discounted(report), output=target, notes=report.notes + notes)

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
        given = _open(model, options)
        return given.discounted(dry_run(given.document, options))

    return for_each(model, None, inspect_one)


def _open(model: ModelLike, options: Options) -> Preprocessed:
    _log.info("reading the model")
    document = runnable(load(model))
    if document.extras.training_info:
        raise BadInput(f"{document.file.name} has training graphs, which a fold would break; export it for inference")
    return preprocessed(document, options)
