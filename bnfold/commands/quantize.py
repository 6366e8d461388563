"""`bnfold quantize`: fold, calibrate, quantize, check, and only then deliver."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from bnfold.check.baseline import Checking
from bnfold.check.runtime import Feeds, Libraries, Runtime
from bnfold.check.snr import check_min_snr
from bnfold.check.user_inputs import Input, ShapesLike, bind, by_name, describe, parse_shapes
from bnfold.commands.attempts import rewrite
from bnfold.commands.batch import PathLike
from bnfold.commands.original import Original, census_of
from bnfold.commands.preprocessing import per_channel
from bnfold.commands.shapes import reshaped
from bnfold.commands.timing.providers import ProviderRuntime
from bnfold.commands.timing.race import Contestant, check_min_speedup, race, require_speedup
from bnfold.data.images import PixelScale
from bnfold.data.user_code import hosting
from bnfold.errors import BadInput, CheckFailed, owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite
from bnfold.files.encode import fits_in_one_file
from bnfold.files.load import Document, ModelFile, ModelLike, reopen
from bnfold.files.provenance import Provenance
from bnfold.files.repairs import runnable
from bnfold.files.save import drafting
from bnfold.graph.analysis import Analysis
from bnfold.graph.interface import fed_inputs
from bnfold.graph.nodes import all_nodes
from bnfold.graph.operators import Tag, has
from bnfold.quantization.holdout import Split
from bnfold.quantization.kept import KeptNodes
from bnfold.quantization.samples import DataLike, Samples
from bnfold.quantization.search import Search
from bnfold.quantization.subject import Subject
from bnfold.reports import FoldReport, QuantizeReport
from bnfold.rewrite.options import Options, PerChannel

_log = logging.getLogger("bnfold")

_LEAST_OPSET = 14  # 13 has a step for each channel of the weights, and 14 has HardSwish
_NO_GAIN = "no layer of this model is likely to gain from int8 on a CPU, so `bnfold fold` may give a faster file"


@owns_its_faults
def quantize(
    model: ModelLike,
    output: PathLike | None = None,
    *,
    data: DataLike,
    samples: int | None = None,
    image_mean: PerChannel = None,
    image_std: PerChannel = None,
    image_order: str | None = None,
    input_shapes: ShapesLike = (),
    set_shape: ShapesLike = (),
    min_snr: float = 15,
    keep: str | Iterable[str] = (),
    min_speedup: float | None = None,
    custom_ops: Libraries = (),
) -> QuantizeReport:
    """Quantize a model to int8, into the file `output`, or else into the report's `model`.

    Raises a BnfoldError, and writes nothing, if an output cannot reach `min_snr` decibels or a gate fails.
    """
    check_min_snr(min_snr)
    check_min_speedup(min_speedup)
    pixels = _pixel_scale(image_mean, image_std, image_order)
    target, runtime = None if output is None else Path(output), Runtime(tuple(custom_ops))
    _log.info("reading the model")
    provenance = Provenance()
    document = runnable(provenance.load(model))
    refuse_to_overwrite(target, model, data, *document.file.data_files, *runtime.custom_ops)
    _check_quantizable(document)
    size = document.file.size
    document, shape_notes = reshaped(document, set_shape, Checking(None, (), None, 0, runtime))
    original, analysis = document.file, Analysis(document.model)
    stream = Samples(data, _inputs(document, analysis, input_shapes), samples, pixels)

    with drafting(target) if target else nullcontext() as draft, hosting(), np.errstate(all="ignore"):
        split = Split(stream)
        kept = KeptNodes(keep)
        fold, folded = _folded(kept.named(document), analysis.opset, split.first, runtime)
        del document, analysis  # frees their weights
        subject = Subject(reopen(folded), kept.matches, replace(runtime, optimize=True))
        search = Search(subject, split)
        result, search_notes = search.best(min_snr), () if search.gains_speed else (_NO_GAIN,)
        del search, subject
        report = QuantizeReport(
            outputs=result.outputs,
            min_snr_db=min_snr,
            calibration_samples=split.calibrated * stream.batch_size,
            held_out_samples=len(split.held_out) * stream.batch_size,
            input_shapes={name: array.shape for name, array in split.held_out[0].items()},
            int8_layers=result.int8_layers,
            float_layers=result.float_layers,
            bytes_before=size,
            bytes_after=result.file.size,
            fold=fold,
            read=provenance.digests(),
            notes=(*search_notes, *shape_notes, *stream.notes, *kept.notes, *fold.notes),
        )
        if result.snr < min_snr:
            miss = f"no int8 model reaches --min-snr {min_snr:g}: the best has {result.snr:.1f} dB"
            raise CheckFailed(f"{miss}. Check that all samples are scaled as the model expects", report)
        report = _timed(report, original, result.file, split.held_out[0], runtime, min_speedup)
        if not draft:
            return replace(report, model=result.file.proto())
        written = reopen(result.file)
        draft.write(written.model, written.extras)
        return replace(report, output=target, notes=report.notes + draft.publish(), written=draft.digests())


def _check_quantizable(document: Document) -> None:
    if not fits_in_one_file(document.model):
        raise BadInput(f"{document.file.name} has over 2 GiB of weights, which is more than `quantize` takes")
    if document.extras.training_info:
        raise BadInput(f"{document.file.name} has training graphs; export it for inference")
    if any(has(node, Tag.QUANTIZATION) or node.op_type.startswith("QLinear") for node in all_nodes(document.model)):
        raise BadInput(f"{document.file.name} is quantized already: give the float model")


def _pixel_scale(mean: PerChannel, std: PerChannel, order: str | None) -> PixelScale | None:
    if order is not None and order.lower() not in ("rgb", "bgr"):
        raise BadInput(f"--image-order is rgb or bgr, not {order!r}")
    if mean is None and std is None:
        if order is not None:
            raise BadInput("--image-order needs --image-mean or --image-std, as the scale of pixels is never guessed")
        return None
    is_bgr = order is not None and order.lower() == "bgr"
    return PixelScale(per_channel("--image-mean", mean, 0), per_channel("--image-std", std, 1), is_bgr)


def _inputs(document: Document, analysis: Analysis, shapes: ShapesLike) -> dict[str, Input]:
    inputs = describe({str(value.name): value for value in fed_inputs(document.model.graph)}, analysis)
    given = by_name(parse_shapes(shapes), inputs, "--input-shape")
    return inputs | {name: bind(name, inputs[name], dims, {}) for name, dims in given}


def _folded(document: Document, opset: int, sample: Feeds, runtime: Runtime) -> tuple[FoldReport, ModelFile]:
    """Every fold is made, since a step for each channel undoes whatever a fold does to the channels' ranges."""
    options = Options(float_only=True, expand_weights=True, opset=max(opset, _LEAST_OPSET))
    original = Original(document, census_of(document.model, document.file.size))
    report, file = rewrite(original, options, None, Checking(None, (), sample, 0, runtime))
    return replace(report, model=None), file


def _timed(
    report: QuantizeReport, original: ModelFile, result: ModelFile, feeds: Feeds, runtime: Runtime, least: float | None
) -> QuantizeReport:
    _log.info("timing both models")
    one_thread = ProviderRuntime(runtime.custom_ops, optimize=True, threads=1)
    timing = race([Contestant(original, feeds), Contestant(result, feeds)], one_thread, least)
    report = replace(report, timing=timing)
    if timing.speedup < 1 and timing.verdict == "slower":
        slower = f"int8 is slower than float on this CPU, at {timing.speedup:.2f}x"
        report = replace(report, notes=(slower, *report.notes))
    require_speedup(timing, least, report)
    return report
