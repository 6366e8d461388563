"""Comparing a quantized model with the float one, on samples that calibration has not seen."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bnfold.check.runtime import Feeds, Runtime, Tensors
from bnfold.check.snr import Signal, decibels
from bnfold.check.traits import traits_of
from bnfold.errors import CouldNotVerify
from bnfold.files.encode import in_memory
from bnfold.files.load import ModelFile, reopen
from bnfold.graph.analysis import Analysis
from bnfold.graph.operators import Tag, has
from bnfold.reports import Fidelity


class Judge:
    def __init__(self, original: ModelFile, names: list[str], samples: Sequence[Feeds], runtime: Runtime) -> None:
        self._names, self._samples, self._runtime = names, samples, runtime
        self._signal = Signal(wanted := self._run(original))
        if any(np.isnan(result[name]).any() for result in wanted for name in names):
            raise CouldNotVerify("the float model gives NaN on this data, so nothing can be compared")
        if len(wanted) > 1 and all(np.array_equal(each[name], wanted[0][name]) for each in wanted for name in names):
            raise CouldNotVerify("the float model gives the same for every sample: check how the data is scaled")

    def fidelity(self, file: ModelFile) -> tuple[Fidelity, ...]:
        got = self._run(file)
        return tuple(
            Fidelity(str(part), decibels(noise), None if part.positions else self._agreement(part.name, got))
            for part, noise in self._signal.noise(got).items()
        )

    def _run(self, file: ModelFile) -> list[Tensors]:
        session = self._runtime.open(file)
        if not {output.name for output in session.native.get_outputs()}.issuperset(self._names):
            document = reopen(file)
            values = ir.convenience.create_value_mapping(document.model.graph)
            document.model.graph.outputs[:] = [values[name] for name in self._names]
            session = self._runtime.open(ModelFile(file.name, in_memory(document.model, document.extras)))
        return [session.run(feeds, self._names) for feeds in self._samples]

    def _agreement(self, name: str, got: list[Tensors]) -> float | None:
        """Top-1 agreement, if the output looks like a classifier's: rows whose largest entry depends on the sample."""
        if len({(each[name].ndim, each[name].shape[1:]) for each in self._signal.wanted}) > 1 or got[0][name].ndim != 2:
            return None
        ours, theirs = (np.concatenate([each[name] for each in results]) for results in (self._signal.wanted, got))
        if ours.shape != theirs.shape or len(set(ours.argmax(1))) < 2 or ours.var(0).mean() < ours.var() / 2:
            return None
        return float((ours.argmax(1) == theirs.argmax(1)).mean())


def judged_tensors(model: ir.Model, analysis: Analysis) -> list[str]:
    """The outputs. For labels, or boxes after NMS, it is the floats before the first discontinuous operator."""
    traits, after_jump = traits_of(model, analysis), set[ir.Value]()

    def is_float(value: ir.Value) -> bool:
        found = traits[str(value.name)]
        return found.is_data and found.is_array and (not found.dtype or found.dtype.is_floating_point())

    for node in model.graph:
        sources = [value for value in node.inputs if value]
        jumps = has(node, Tag.DISCONTINUOUS) and any(map(is_float, sources))
        if jumps or (not has(node, Tag.LAYER) and not after_jump.isdisjoint(sources)):
            after_jump.update(node.outputs)
    judged, reached = [], list(dict.fromkeys(model.graph.outputs))
    for value in reached:
        if is_float(value) and value not in after_jump:
            judged.append(str(value.name))
        elif traits[str(value.name)].is_data and (maker := value.producer()) is not None:
            reached += (source for source in dict.fromkeys(maker.inputs) if source and source not in reached)
    if not judged:
        raise CouldNotVerify("the model has no output of floats that depends on its inputs, so nothing can be compared")
    return judged
