"""`bnfold fold` and `bnfold inspect`: rewrite, verify, and only then deliver."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from bnfold.check.baseline import Checking
from bnfold.check.runtime import Libraries, Runtime
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.commands.attempts import dry_run, rewrite
from bnfold.commands.batch import Models, Output, PathLike, for_each
from bnfold.commands.bench import measure
from bnfold.commands.preprocessing import preprocessed
from bnfold.commands.shapes import reshaped
from bnfold.commands.timing.providers import ProviderRuntime
from bnfold.commands.timing.race import check_min_speedup, require_speedup
from bnfold.errors import BadInput, BnfoldError, CouldNotVerify, owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite
from bnfold.files.load import ModelLike, reopen
from bnfold.files.provenance import Provenance, recording
from bnfold.files.repairs import runnable
from bnfold.files.save import drafting
from bnfold.garbage import collector_paused
from bnfold.graph.nodes import count_nodes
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

    def fold_one(model: ModelLike, target: Path | None) -> FoldReport:
        with recording() as provenance, ExitStack() as stack:
            try:
                with collector_paused():
                    original = _Original(provenance, model, options, checking if verify else None)
                    source = original.document.file
                    refuse_to_overwrite(target, *source.data_files, inputs, *runtime.custom_ops)
                    draft = stack.enter_context(drafting(target)) if target else None
                    with original.discounting_failures():
                        report, file = rewrite(original.document, options, draft, checking if verify else None)
            except CouldNotVerify as failure:
                raise CouldNotVerify(f"{failure}. To fold without a check, pass --no-verify", failure.report) from None
            report = provenance.stamp(original.discounted(report))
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
            original = _Original(provenance, model, options)
            with original.discounting_failures():
                return provenance.stamp(original.discounted(dry_run(original.document, options)))

    return for_each(model, None, inspect_one)


class _Original:
    """The model that a result must equal: the user's, with the input shapes and the preprocessing that they ask for."""

    def __init__(
        self, provenance: Provenance, model: ModelLike, options: Options, checking: Checking | None = None
    ) -> None:
        _log.info("reading the model")
        document = runnable(provenance.load(model))
        if document.extras.training_info:
            name = document.file.name
            raise BadInput(f"{name} has training graphs, which a fold would break; export it for inference")
        self._nodes, self._bytes = count_nodes(document.model), document.file.size
        document, self._notes = reshaped(document, options.set_shape, checking)
        self._preprocessed = preprocessed(document, options)
        self.document = self._preprocessed.document

    def discounted(self, report: FoldReport) -> FoldReport:
        """The report, with a `before` that describes the user's file."""
        parameters = report.before.parameters - self._preprocessed.added_parameters
        before = replace(report.before, nodes=self._nodes, bytes=self._bytes, parameters=parameters)
        return replace(report, before=before, notes=(*self._notes, *report.notes))

    @contextmanager
    def discounting_failures(self) -> Iterator[None]:
        try:
            yield
        except BnfoldError as failure:
            if isinstance(failure.report, FoldReport):
                failure.report = self.discounted(failure.report)
            raise
