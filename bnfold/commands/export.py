"""`export`: load, convert, check against PyTorch, and only then write."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir
from torch import nn

from bnfold.check.user_inputs import ShapesLike
from bnfold.commands.recalibrate import settle
from bnfold.errors import BadInput, BnfoldError
from bnfold.files.encode import in_memory
from bnfold.files.save import drafting
from bnfold.graph.interface import fed_inputs
from bnfold.pytorch.checkpoints import checkpoint as checkpoints
from bnfold.pytorch.checkpoints.checkpoint import CheckpointLike, ModelArguments, refuse_to_overwrite
from bnfold.pytorch.export.conversion import Conversion, Converting
from bnfold.pytorch.export.converters import DEFAULT_OPSET
from bnfold.pytorch.export.inputs import InputsLike, describe
from bnfold.pytorch.recalibration.data import DEFAULT_BATCH_SIZE, Data, DataLike
from bnfold.pytorch.recalibration.ranks import joined
from bnfold.pytorch.user_code import hosting
from bnfold.reports import ExportReport, FoldReport, Shape, VerifyReport


def export(
    checkpoint: CheckpointLike,
    output: str | os.PathLike[str] | None = None,
    *,
    model: str | nn.Module | None = None,
    model_args: ModelArguments = (),
    key: str | None = None,
    trust: bool = False,
    input_shapes: ShapesLike = (),
    inputs: InputsLike | None = None,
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
) -> ExportReport:
    """Convert a checkpoint, a module or a state dict to ONNX, in eval mode and checked against PyTorch.

    The model is written to `output`, or without one is returned as `report.model`. The other arguments are the
    options of `bnfold export`. Raises BadInput, CheckFailed or CouldNotVerify, and then writes nothing.
    """
    if recalibrate is None and (samples is not None or device != "cpu" or batch_size != DEFAULT_BATCH_SIZE):
        raise BadInput("--samples, --batch-size and --device apply to --recalibrate DATA, which is not given")
    target = None if output is None else Path(output)
    group = nullcontext() if recalibrate is None else joined()  # the data's own code may need it
    with hosting(), group, TemporaryDirectory(prefix="bnfold-") as folder:
        loaded = checkpoints.load(checkpoint, model, model_args, key, trust)
        data = None if recalibrate is None else Data(recalibrate, loaded.module, samples, batch_size, seed)
        described = describe(loaded, input_shapes, inputs, data and data.example())
        # Whatever can be refused is refused before recalibration, which can take hours.
        with drafting(target or Path(folder, "model.onnx")) as draft:
            refuse_to_overwrite(draft.target, loaded.file, data and data.file, inputs)
            converting = Converting(loaded, opset, one_path, tolerance, seed, draft, Path(folder))
            statistics = settle(loaded, data, device) if data else None
            report = ExportReport(loaded.format, loaded.architecture, loaded.key, statistics, loaded.notes)
            if statistics and statistics.rank:
                return report
            try:
                result = converting.run(described, fixed_batch)
                report = _with_graph(report, result)
                if fold:
                    folded, result = converting.fold(result, described)
                    report = replace(report, fold=folded)
            except BnfoldError as failure:
                failure.report = _with_findings(report, failure.report)
                raise
            report = replace(report, bytes=result.file.size, verification=result.verification)
            if target is None:
                return replace(report, model=in_memory(result.model, onnx.ModelProto()))
            return replace(report, output=target, notes=report.notes + draft.publish())


def _with_graph(report: ExportReport, result: Conversion) -> ExportReport:
    graph = result.model.graph
    return replace(
        report,
        notes=report.notes + result.notes,
        inputs=_shapes(fed_inputs(graph)),
        outputs=_shapes(graph.outputs),
        opset=graph.opset_imports[""],
        batchnorms=sum(node.op_type == "BatchNormalization" for node in graph.all_nodes()),
    )


def _with_findings(report: ExportReport, findings: object) -> ExportReport | None:
    if isinstance(findings, VerifyReport):
        return replace(report, verification=findings)
    return replace(report, fold=findings) if isinstance(findings, FoldReport) else None


def _shapes(values: Sequence[ir.Value]) -> dict[str, Shape]:
    return {str(v.name): tuple(size if isinstance(size, int) else str(size) for size in v.shape or ()) for v in values}
