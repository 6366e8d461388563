"""Judging a lossy model, such as a quantized one, by the signal-to-noise ratio of its outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.check.baseline import Baseline, Checking
from bnfold.check.inputs.feeder import Sample
from bnfold.check.interface import pair_inputs, pair_outputs
from bnfold.check.logits import pair_logits
from bnfold.check.outputs import Candidate
from bnfold.check.properties import properties_of
from bnfold.check.runtime import Feeds, Tensors
from bnfold.check.snr import Signal, decibels
from bnfold.errors import CouldNotVerify
from bnfold.files.load import Document
from bnfold.graph.analysis import Analysis
from bnfold.graph.operators import Tag, has
from bnfold.reports import Fidelity, VerifyReport

_RANDOM_INPUTS = "these inputs are random, and a quantized model is made for real ones: give --inputs"


def check_lossy(first: Document, second: Document, checking: Checking, by_position: bool, least: float) -> VerifyReport:
    analysis = Analysis(first.model)
    baseline, judged = Baseline(first, analysis, checking), judged_tensors(first.model, analysis)
    twins = properties_of(second.model, Analysis(second.model))
    names = {name: name for name in judged if name in twins}
    names |= pair_logits(first.model.graph, second.model.graph, baseline.properties, twins)
    names |= pair_inputs(first.model, second.model, by_position) | pair_outputs(first.model, second.model, by_position)
    if missing := [name for name in judged if name not in names]:
        raise CouldNotVerify(f"an SNR takes floats such as '{missing[0]}', and {second.file.name} has none to match")

    def check(accepted: list[Sample]) -> VerifyReport:
        samples = [each.feeds for each in accepted if checking.inputs is not None or not each.is_extreme]
        judge = Judge(Candidate(first.file, checking.runtime), judged, baseline.outputs, samples)
        outputs = judge.fidelity(Candidate(second.file, checking.runtime, names))
        worst = min(outputs, key=lambda each: each.snr_db)
        shapes = tuple({name: array.shape for name, array in feeds.items()} for feeds in samples)
        advice = None if checking.inputs is not None else _RANDOM_INPUTS
        report = VerifyReport("equivalent", advice, tensors_compared=len(judged), input_shapes=shapes, outputs=outputs)
        if worst.snr_db >= least:
            return report
        reason = f"'{worst.tensor}' has {worst.snr_db:.1f} dB, which is below --min-snr {least:g}"
        return replace(report, verdict="different", reason="; ".join(filter(None, [reason, advice])))

    return baseline.on_samples(check)


class Judge:
    """Compares models with one original. They run with onnxruntime's optimizer on, which is what makes int8 kernels."""

    def __init__(self, original: Candidate, judged: list[str], outputs: list[str], samples: Sequence[Feeds]) -> None:
        self._judged, self._samples, self._are_outputs = judged, samples, set(judged) <= set(outputs)
        self.wanted = self._run(original)
        arrays = [result[name] for result in self.wanted for name in judged]
        if any(np.isnan(array).any() for array in arrays):
            raise CouldNotVerify("the original gives NaN on these inputs, so nothing can be compared")
        if not any(array.any() for array in arrays):
            raise CouldNotVerify("the original gives only zeros on these inputs, so nothing can be compared")
        self._signal = Signal(self.wanted)

    def fidelity(self, candidate: Candidate) -> tuple[Fidelity, ...]:
        got = self._run(candidate)
        return tuple(
            Fidelity(str(part), decibels(noise), None if part.positions else self._agreement(part.name, got))
            for part, noise in self._signal.noise(got).items()
        )

    def _run(self, model: Candidate) -> list[Tensors]:
        if self._are_outputs:
            return model.run_file(self._judged, self._samples, optimize=True)
        return replace(model, runtime=replace(model.runtime, optimize=True)).run(self._judged, self._samples)

    def _agreement(self, name: str, got: list[Tensors]) -> float | None:
        """Top-1 agreement, if the output looks like a classifier's: rows whose largest entry depends on the sample."""
        if len({each[name].shape[1:] for each in (*self.wanted, *got)}) > 1 or got[0][name].ndim != 2:
            return None
        ours, theirs = (np.concatenate([each[name] for each in results]) for results in (self.wanted, got))
        if ours.shape != theirs.shape or len(set(ours.argmax(1))) < 2 or ours.var(0).mean() < ours.var() / 2:
            return None
        return float((ours.argmax(1) == theirs.argmax(1)).mean())


def judged_tensors(model: ir.Model, analysis: Analysis) -> list[str]:
    """The outputs, but for labels or boxes after NMS, the floats before the first discontinuous operator."""
    properties, discontinuous = properties_of(model, analysis), set[ir.Value]()

    def is_float(value: ir.Value) -> bool:
        found = properties[str(value.name)]
        return found.is_data and found.is_array and (not found.dtype or found.dtype.is_floating_point())

    # A discontinuity counts only if no layer follows. An early one, such as a mask's threshold, leaves outputs smooth.
    for node in model.graph:
        sources = [value for value in node.inputs if value]
        is_jump = has(node, Tag.DISCONTINUOUS) and any(map(is_float, sources))
        if is_jump or (not has(node, Tag.LAYER) and not discontinuous.isdisjoint(sources)):
            discontinuous.update(node.outputs)
    judged, reached = [], list(dict.fromkeys(model.graph.outputs))
    for value in reached:
        if is_float(value) and value not in discontinuous:
            judged.append(str(value.name))
        elif properties[str(value.name)].is_data and (maker := value.producer()) is not None:
            reached += (source for source in dict.fromkeys(maker.inputs) if source and source not in reached)
    if not judged:
        raise CouldNotVerify("the model has no output of floats that depends on its inputs, so nothing can be compared")
    return judged
