"""The most general ONNX model that agrees with PyTorch: with an open batch if that works, by either exporter."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import bnfold
from bnfold.check.runtime import Feeds
from bnfold.commands.verify import check_against, check_tolerance
from bnfold.errors import BnfoldError, CheckFailed, CouldNotVerify
from bnfold.files.load import ModelFile, load
from bnfold.files.save import Draft, drafting
from bnfold.graph.interface import fed_inputs
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.export.converters import converters_for, to_onnx
from bnfold.pytorch.export.inputs import Input, with_open_batch
from bnfold.pytorch.export.samples import Sample, Sampler
from bnfold.pytorch.signature import Signature
from bnfold.pytorch.user_code import blaming, listing
from bnfold.reports import FoldReport, VerifyReport

_RANDOM = (
    "could not verify: the model draws random numbers in eval mode. Look for F.dropout without "
    "training=self.training, or a model that was traced while training"
)

log = logging.getLogger("bnfold")


@dataclass(frozen=True)
class Conversion:
    model: ir.Model
    file: ModelFile
    samples: list[Sample]
    verification: VerifyReport
    notes: tuple[str, ...] = ()


class Converting:
    """Each model that is tried goes into the draft, so the one that passes is left there."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        opset: int,
        one_path: bool,
        tolerance: float | None,
        seed: int,
        draft: Draft,
        scratch: Path,
    ) -> None:
        check_tolerance(tolerance)
        self._checkpoint, self._converters, self._opset = checkpoint, converters_for(checkpoint, opset, one_path), opset
        self._tolerance, self._seed, self._draft, self._scratch = tolerance, seed, draft, scratch
        self._sampler = Sampler(Signature(checkpoint.module), seed)

    def run(self, inputs: list[Input], fixed_batch: bool) -> Conversion:
        notes = _batch_dependence(self._checkpoint.module)
        opened = inputs if fixed_batch else with_open_batch(inputs)
        try:
            result = self._first_success(opened, notes)
        except BnfoldError as failure:
            if opened is inputs:
                raise
            result = self._first_success(inputs, notes)
            cause = re.split(r"\. |; ", str(failure))[0]
            notes.append(f"the batch size is fixed at {inputs[0].shape[0]}, because an open one fails ({cause})")
        return replace(result, notes=tuple(notes))

    def fold(self, result: Conversion, inputs: list[Input]) -> tuple[FoldReport, Conversion]:
        plain, folded = self._scratch / "plain.onnx", self._scratch / "folded.onnx"
        with drafting(plain) as copy:
            copy.write(result.model)
            copy.publish()
        example = _feeds(result.model, result.samples[0])
        try:
            # Given shapes alone, it tries two batch sizes.
            report = bnfold.fold(
                plain,
                folded,
                input_shapes={name: array.shape for name, array in example.items()},
                inputs=example if any(item.has_values for item in inputs) else None,
                tolerance=self._tolerance,
                seed=self._seed,
            )
        except BnfoldError as failure:
            raise type(failure)(
                f"the export is sound, but `bnfold fold` fails on it: {failure}", failure.report
            ) from None
        return replace(report, output=None), self._checked(load(folded).model, result.samples)

    def _first_success(self, inputs: list[Input], hints: list[str]) -> Conversion:
        log.info("running the model in PyTorch")
        samples, failures = self._sampler.draw(inputs, hints), []
        for converter in self._converters:
            log.info("converting to ONNX")
            try:
                with blaming(f"PyTorch cannot export {self._checkpoint.architecture} to opset {self._opset}"):
                    model = to_onnx(converter, self._checkpoint.module, inputs, samples, self._opset, self._scratch)
                return self._checked(model, samples)
            except BnfoldError as failure:
                if self._sampler.is_random and isinstance(failure, CheckFailed):
                    raise CouldNotVerify(_RANDOM) from None
                if isinstance(failure, CouldNotVerify) and getattr(failure.report, "tensors_compared", None):
                    raise  # the samples show nothing, whichever exporter is used
                failures.append(failure)
        raise max(failures, key=lambda failure: failure.report is not None)  # one that got as far as the check

    def _checked(self, model: ir.Model, samples: list[Sample]) -> Conversion:
        log.info("checking against PyTorch")
        file = self._draft.write(model)
        with blaming("the model's inputs and outputs must have types that numpy has"):
            feeds = [_feeds(model, sample) for sample in samples]
            expected = [{name: tensor.numpy() for name, tensor in sample.outputs.items()} for sample in samples]
        verification = check_against(file, feeds, expected, self._tolerance)
        verification.require()
        return Conversion(model, file, samples, verification)


def _feeds(model: ir.Model, sample: Sample) -> Feeds:
    """The exporters drop an input that the model does not use."""
    return {str(value.name): sample.inputs[str(value.name)].numpy() for value in fed_inputs(model.graph)}


def _batch_dependence(module: nn.Module) -> list[str]:
    names = [name for name, m in module.named_modules() if isinstance(m, _BatchNorm) and m.running_mean is None]
    if not names:
        return []
    return [
        f"each output depends on the rest of its batch, because of track_running_stats=False in {listing(names, 3)}. "
        "--recalibrate DATA gives such layers fixed statistics"
    ]
