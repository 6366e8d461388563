"""`export`: load, convert, fold, check against PyTorch, and only then write."""

import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
from torch import nn

from bnfold.check.user_inputs import ShapesLike, parse_shapes
from bnfold.commands import fold as folding
from bnfold.commands.preprocessing import preprocessed
from bnfold.data.user_code import hosting
from bnfold.errors import BadInput, BnfoldError, owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite
from bnfold.files.encode import in_memory
from bnfold.files.load import ModelFile, load
from bnfold.files.provenance import recording
from bnfold.files.save import drafting
from bnfold.graph.interface import fed_inputs
from bnfold.pytorch.checkpoints import checkpoint as checkpoints
from bnfold.pytorch.checkpoints.architecture import MissingFlag
from bnfold.pytorch.checkpoints.checkpoint import CheckpointLike, ModelArguments
from bnfold.pytorch.export.checked_export import CheckedExport, Exported, ExportOptions, MetadataLike, parse_metadata
from bnfold.pytorch.export.exporters import DEFAULT_OPSET
from bnfold.pytorch.export.inputs import NO_SHAPE, Input, InputsLike, TypesLike, describe, with_types
from bnfold.pytorch.export.outputs import OutputsLike
from bnfold.pytorch.recalibration.data import DEFAULT_BATCH_SIZE, Data, DataLike
from bnfold.pytorch.recalibration.ranks import Group, joined
from bnfold.pytorch.recalibration.settle import settle
from bnfold.reports import ExportReport, FoldReport, Shape, VerifyReport
from bnfold.rewrite.options import OPTIONS, Options, flag_of

Keywords = dict[str, Any]


@owns_its_faults
def export(
    checkpoint: CheckpointLike,
    output: str | os.PathLike[str] | None = None,
    *,
    model: str | nn.Module | None = None,
    model_args: ModelArguments = (),
    key: str | None = None,
    trust: bool = False,
    input_shapes: ShapesLike = (),
    input_types: TypesLike = (),
    inputs: InputsLike | None = None,
    outputs: OutputsLike = (),
    metadata: MetadataLike = (),
    fixed_batch: bool = False,
    one_path: bool = False,
    seed: int = 0,
    opset: int = DEFAULT_OPSET,
    tolerance: float | None = None,
    recalibrate: DataLike | None = None,
    samples: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    device: str = "cpu",
    fold: bool = False,
    **fold_options: Any,
) -> ExportReport:
    """Convert a checkpoint, a module or a state dict to ONNX, in eval mode and checked against PyTorch.

    The model is written to `output`, or without one is returned as `report.model`. The other arguments are the
    options of `bnfold export`. Raises a BnfoldError, and then writes nothing.
    """
    if recalibrate is None and (samples is not None or device != "cpu" or batch_size != DEFAULT_BATCH_SIZE):
        raise BadInput("--samples, --batch-size and --device apply to --recalibrate DATA, which is not given")
    _check_fold_options(fold_options, fold)
    options = ExportOptions(
        opset=opset,
        fixed_batch=fixed_batch,
        one_path=one_path,
        outputs=outputs,
        metadata=parse_metadata(metadata),
        tolerance=tolerance,
        seed=seed,
    )
    target = None if output is None else Path(output)
    is_described = bool(parse_shapes(input_shapes)) or inputs is not None or recalibrate is not None
    # The processes join before the user's code is loaded, since a data loader may need their group.
    joining = nullcontext(Group()) if recalibrate is None else joined()
    with hosting(), joining as group, recording() as provenance, TemporaryDirectory(prefix="bnfold-") as folder:
        try:
            loaded = checkpoints.load(checkpoint, model, model_args, key, trust)
        except MissingFlag as failure:
            also = "" if is_described or failure.knows_inputs else f". Also, {NO_SHAPE}"
            raise BadInput(f"{failure}{also}") from None
        provenance.add(*loaded.files)
        data = None if recalibrate is None else Data(recalibrate, loaded.module, samples, batch_size, seed)
        described = with_types(describe(loaded, input_shapes, inputs, data and data.example()), input_types)
        # What can be refused without running the model is refused before recalibration, which can take hours.
        refuse_to_overwrite(target, *loaded.files, data and data.file, inputs)
        with drafting(target or Path(folder, "model.onnx")) as draft:
            _refuse_to_replace_another_kind(draft.target)
            exporting = CheckedExport(loaded, options, draft, Path(folder))
            statistics = settle(loaded, data, group, device) if data else None
            advice = loaded.conventions.example_notes if not is_described else ()
            report = ExportReport(loaded.format, loaded.architecture, loaded.key, statistics, loaded.notes + advice)
            if statistics and statistics.rank:
                return report
            report = _convert(exporting, described, report, fold_options if fold else None, output is not None)
        return provenance.stamp(report)


def _convert(
    exporting: CheckedExport, inputs: list[Input], report: ExportReport, fold_options: Keywords | None, to_file: bool
) -> ExportReport:
    try:
        result = exporting.run(inputs)
        report = _with_graph(report, result)
        if fold_options is not None:
            folded, result = _fold(result, exporting, any(item.uses_example for item in inputs), fold_options)
            report = replace(report, fold=folded)
    except BnfoldError as failure:
        failure.report = _with_findings(report, failure.report)
        raise
    report = replace(report, bytes=result.file.size, verification=result.verification)
    if not to_file:
        return replace(report, model=ModelFile("the model", in_memory(result.model)).proto())
    draft = exporting.draft
    return replace(report, output=draft.target, notes=report.notes + draft.publish(), written=draft.digests())


def _check_fold_options(options: Mapping[str, object], fold: bool) -> None:
    for name, value in options.items():
        if name not in OPTIONS or name == "set_shape":  # the export itself chooses the shapes
            raise BadInput(f"export has no option '{name}'")
        is_given = value is not OPTIONS[name].default and not (isinstance(value, tuple | list) and not value)
        if is_given and not fold:
            raise BadInput(f"{flag_of(name)} applies to --fold, which is not given")


def _refuse_to_replace_another_kind(target: Path) -> None:
    """The user's code may read any file, so to be safe only an ONNX file is ever overwritten."""
    with suppress(FileNotFoundError), target.open("rb") as file:
        if target.resolve().suffix.lower() != ".onnx" and file.read(1) not in (b"", b"\x08"):
            raise BadInput(f"cannot write {target}: that would overwrite a file that is no ONNX model")


def _fold(
    exported: Exported, exporting: CheckedExport, uses_example: bool, options: Keywords
) -> tuple[FoldReport, Exported]:
    plain, folded = exported.file.source, exporting.scratch / "folded.onnx"
    assert isinstance(plain, Path)  # the draft, which the check of the folded model replaces
    feeds = list(map(preprocessed(load(plain), Options(**options)).raw, exported.feeds))
    shapes = {name: array.shape for name, array in feeds[0].items()}
    inputs = feeds[0] if uses_example else None  # given only shapes, fold tries two batch sizes
    checking = {"tolerance": exporting.options.tolerance, "seed": exporting.options.seed}
    try:
        report = folding.fold(plain, folded, input_shapes=shapes, inputs=inputs, **options, **checking)
    except BnfoldError as failure:
        failure.args = (f"the export is sound, but `bnfold fold` fails on it: {failure}",)
        raise
    result = exporting.check(load(folded).model, feeds, exported.expected)
    return replace(report, output=None, read=(), written=()), result


def _with_graph(report: ExportReport, result: Exported) -> ExportReport:
    graph = result.model.graph
    return replace(
        report,
        notes=report.notes + result.notes,
        inputs={str(value.name): _shape(value) for value in fed_inputs(graph)},
        outputs={str(value.name): _shape(value) for value in graph.outputs},
        types={name: str(array.dtype) for name, array in (result.feeds[0] | result.expected[0]).items()},
        metadata=dict(result.model.metadata_props),
        opset=graph.opset_imports[""],
        batchnorms=sum(node.op_type == "BatchNormalization" for node in graph.all_nodes()),
    )


def _shape(value: ir.Value) -> Shape:
    dims = enumerate(value.shape or ())
    return tuple(size if isinstance(size, int) else size.value or ("?" if axis else "batch") for axis, size in dims)


def _with_findings(report: ExportReport, findings: object) -> ExportReport | None:
    if isinstance(findings, VerifyReport):
        return replace(report, verification=findings)
    return replace(report, fold=replace(findings, read=())) if isinstance(findings, FoldReport) else None
