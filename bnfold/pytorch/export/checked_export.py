"""Exporting until a model agrees with PyTorch: with each exporter, first with a dynamic batch and then without."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnfold.check.outputs import check_against
from bnfold.check.properties import check_tolerance
from bnfold.check.runtime import Feeds
from bnfold.errors import BadInput, BnfoldError, CheckFailed, CouldNotVerify, blaming
from bnfold.files.load import ModelFile
from bnfold.files.save import Draft
from bnfold.graph.interface import fed_inputs
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.export.exporters import exporters_for, to_onnx
from bnfold.pytorch.export.inputs import Input, with_dynamic_batch
from bnfold.pytorch.export.outputs import Outputs, OutputsLike
from bnfold.pytorch.export.samples import Sample, Sampler
from bnfold.pytorch.signature import Signature, Tensors
from bnfold.reports import VerifyReport
from bnfold.text import listing

_RANDOM = (
    "could not verify: the model draws random numbers in eval mode. Look for F.dropout without "
    "training=self.training, or a model that was traced while training"
)

log = logging.getLogger("bnfold")

MetadataLike = Mapping[str, object] | Iterable[str]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    opset: int
    fixed_batch: bool
    one_path: bool
    outputs: OutputsLike
    metadata: Mapping[str, str]
    tolerance: float | None
    seed: int


def parse_metadata(metadata: MetadataLike) -> dict[str, str]:
    if isinstance(metadata, Mapping):
        return {str(key): str(value) for key, value in metadata.items()}
    parts = [text.partition("=") for text in ([metadata] if isinstance(metadata, str) else metadata)]
    if wrong := ["".join(part) for part in parts if not (part[0].strip() and part[1])]:
        raise BadInput(f"--metadata takes KEY=VALUE, not '{wrong[0]}'")
    return {key.strip(): value for key, _, value in parts}


@dataclass(frozen=True)
class Exported:
    model: ir.Model
    file: ModelFile
    feeds: list[Feeds]
    expected: list[Feeds]  # what PyTorch makes of them
    verification: VerifyReport
    notes: tuple[str, ...] = ()


class CheckedExport:
    """Each model that is tried goes into the draft, so the one that passes is left there."""

    def __init__(self, checkpoint: Checkpoint, options: ExportOptions, draft: Draft, scratch: Path) -> None:
        check_tolerance(options.tolerance)
        self._checkpoint, self.options, self.draft, self.scratch = checkpoint, options, draft, scratch
        self._exporters = exporters_for(checkpoint, options.opset, options.one_path, scratch)
        outputs = Outputs(options.outputs, checkpoint.conventions.output_names)
        self._sampler = Sampler(Signature(checkpoint.module), outputs, options.seed)

    def run(self, inputs: list[Input]) -> Exported:
        notes = _batch_dependence(self._checkpoint.module)
        metadata = {**self._checkpoint.conventions.prepare(inputs[0].shape), **self.options.metadata}
        dynamic = inputs if self.options.fixed_batch else with_dynamic_batch(inputs)
        try:
            result = self._first_success(dynamic, metadata, notes)
        except BnfoldError as failure:
            if dynamic is inputs:
                raise
            result = self._first_success(inputs, metadata, notes)
            cause = re.split(r"\. |; ", str(failure))[0]
            notes.append(f"the batch size is fixed at {inputs[0].shape[0]}, because a dynamic one fails ({cause})")
        return replace(result, notes=(*notes, *result.notes))

    def check(self, model: ir.Model, feeds: list[Feeds], expected: list[Feeds]) -> Exported:
        """Put a model into the draft, and raise unless it agrees with PyTorch."""
        log.info("checking against PyTorch")
        file = self.draft.write(model)
        verification = check_against(file, feeds, expected, self.options.tolerance)
        verification.require()
        return Exported(model, file, feeds, expected, verification)

    def _first_success(self, inputs: list[Input], metadata: dict[str, str], hints: list[str]) -> Exported:
        log.info("running the model in PyTorch")
        samples, failures = self._sampler.draw(inputs, hints), []
        for exporter in self._exporters:
            log.info("converting to ONNX")
            try:
                model = to_onnx(exporter, self._checkpoint, inputs, samples, self.options.opset)
                model.metadata_props.update(metadata)
                feeds = [_feeds(model, sample) for sample in samples]
                result = self.check(model, feeds, [_arrays(sample.outputs) for sample in samples])
            except BnfoldError as failure:
                if self._sampler.is_random and isinstance(failure, CheckFailed):
                    raise CouldNotVerify(_RANDOM) from None
                if isinstance(failure, CouldNotVerify) and getattr(failure.report, "tensors_compared", None):
                    raise  # the samples give no evidence, so another exporter cannot help
                failures.append(failure)
            else:
                return replace(result, notes=tuple(map(_type_note, self._sampler.guessed_types(inputs, samples[0]))))
        raise max(failures, key=lambda failure: failure.report is not None)  # prefer a failed check, which says more


def _feeds(model: ir.Model, sample: Sample) -> Feeds:
    """The sample's inputs, less those that the exporter has dropped as unused."""
    used = {value.name for value in fed_inputs(model.graph)}
    return _arrays({name: tensor for name, tensor in sample.inputs.items() if name in used})


def _arrays(tensors: Tensors) -> Feeds:
    with blaming("the model's inputs and outputs must have types that numpy has"):
        return {name: tensor.numpy() for name, tensor in tensors.items()}


def _type_note(name: str) -> str:
    return f"'{name}' is float32, though the model also takes integers there. For those, add --input-type {name}:int64"


def _batch_dependence(module: nn.Module) -> list[str]:
    names = [name for name, m in module.named_modules() if isinstance(m, _BatchNorm) and m.running_mean is None]
    if not names:
        return []
    return [
        f"each output depends on the rest of its batch, because of track_running_stats=False in {listing(names, 3)}. "
        "--recalibrate DATA gives such layers fixed statistics"
    ]
