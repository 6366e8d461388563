"""Runs two models, one after the other, and tells a fault from rounding."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from bnfold.check.findings import Findings, Results, compare, nudged
from bnfold.check.inputs import Feeder
from bnfold.check.probes import Probe, Side, final_heads, tolerances, unsteady
from bnfold.check.runtime import Feeds, RunFailed, Runtime
from bnfold.errors import CheckFailed
from bnfold.files.load import ModelFile
from bnfold.reports import Comparison

_log = logging.getLogger("bnfold")


class Judge:
    """What checking needs to know of the original. It is taken before the graph is edited."""

    def __init__(
        self,
        file: ModelFile,
        original: Side,
        other: Side,
        feeder: Feeder,
        runtime: Runtime,
        tolerance: float | None,
    ) -> None:
        graph, analysis = original
        self._original, self._feeder, self._runtime = file, feeder, runtime
        self._outputs = {value.name or "" for value in graph.outputs}
        self._heads = final_heads(original, other)
        self._unsteady = list(unsteady(original, other.graph))
        defaults = tolerances(graph, analysis)
        self._tolerances = defaults if tolerance is None else dict.fromkeys(defaults, tolerance)
        self._allows_for_noise = tolerance is None
        self._samples: list[Feeds] = []
        self._wanted: Results = []

    def check(
        self, file: ModelFile, names: Collection[str | None], boundaries: Sequence[str] = (), finite: Sequence[str] = ()
    ) -> Findings:
        """Compare with a model that has the tensors `names`, and in which those of `finite` must not overflow."""
        heads = [probe for probe in self._heads if probe.other in names]
        pins = heads + [probe for probe in self._unsteady if probe.other in names]
        inner = [Probe(name, name, "boundary") for name in boundaries]
        ends = heads + [Probe(name, name, "output") for name in self._outputs]
        _log.info("running the original")
        fetched = {probe.name for probe in inner + pins} - self._outputs
        self._samples, self._wanted = self._feeder.first_working(self._runtime.open(self._original, fetched))
        _log.info("running the other model")
        whole = self._compare(file, inner + ends, [], finite)
        if not whole.failures:
            return whole
        _log.info("telling faults from rounding")
        if not inner:
            return self._end_to_end(file, whole, ends, pins, capped=True)
        # Fed with the original's numbers at every boundary, each rewrite answers for its own error alone.
        alone = self._compare(file, inner + ends, inner + pins, finite)
        if alone.failures:
            return replace(alone, culprits=tuple(alone.failures))
        at_ends = {probe.name for probe in ends}
        whole = replace(whole, comparisons=[c for c in whole.comparisons if c.tensor in at_ends])
        final = self._end_to_end(file, whole, ends, pins, capped=False)
        # If each rewrite passes and their sum does not, the least exact one is the first to go.
        culprits = (max(alone.comparisons, key=lambda c: c.error),) if final.failures else ()
        return replace(
            final,
            differences=whole.differences,
            comparisons=[c for c in alone.comparisons if c.tensor not in at_ends] + final.comparisons,
            culprits=culprits,
        )

    def _end_to_end(
        self, file: ModelFile, whole: Findings, ends: list[Probe], pins: list[Probe], capped: bool
    ) -> Findings:
        findings = whole
        if findings.failures and pins:
            # A head can turn rounding into a large difference. So compare what goes into it, and go on
            # from the original's numbers, which checks the head and what follows by themselves.
            remark = "the outputs differ by what a head, a quantiser or chance makes of equal values"
            findings = replace(self._compare(file, ends, pins), remarks=(remark,))
        if findings.failures and self._allows_for_noise:
            own_ends, own_pins = ([probe._replace(other=probe.name) for probe in probes] for probes in (ends, pins))
            samples = nudged(self._samples, max(comparison.tolerance for comparison in findings.failures))
            findings = findings.allowing_for(self._compare(self._original, own_ends, own_pins, samples=samples), capped)
        same_fault = findings.failures and findings.failures[0].tensor == whole.failures[0].tensor
        return whole if same_fault else findings

    def _compare(
        self,
        file: ModelFile,
        probes: list[Probe],
        pins: list[Probe],
        finite: Sequence[str] = (),
        samples: list[Feeds] | None = None,
    ) -> Findings:
        """Run a model in which the readers of each pin get the original's numbers, and compare the probes and pins."""
        by_name = {probe.name: probe for probe in pins + probes}
        probes = [by_name[name] for name in self._tolerances if name in by_name]
        pins = [pin for pin in pins if isinstance(self._wanted[0][pin.name], np.ndarray)]
        fed = [
            sample | {_pinned(pin.other): wanted[pin.name] for pin in pins}
            for sample, wanted in zip(samples or self._samples, self._wanted, strict=True)
        ]
        session = self._runtime.open(
            _pin(file, pins, fed), {*(probe.other for probe in probes), *finite} - self._outputs
        )
        try:
            got = [session.run(sample) for sample in fed]
        except RunFailed as failure:
            raise CheckFailed(f"{failure}, on inputs that the original accepts") from None
        findings = compare(probes, self._samples, self._wanted, got, self._tolerances)
        overflows = [
            Comparison(name, "boundary", np.inf, 0.0) for name in finite if any(np.isinf(r[name]).any() for r in got)
        ]
        return replace(findings, comparisons=overflows + findings.comparisons)


def _pinned(name: str) -> str:
    return f"{name} (from the original)"


def _pin(file: ModelFile, pins: Iterable[Probe], samples: list[Feeds]) -> ModelFile:
    """The model with the readers of some tensors reading new inputs instead."""
    if not (new := {pin.other: _pinned(pin.other) for pin in pins}):
        return file
    model = onnx.ModelProto.FromString(bytes(file.data))
    for name in new.values():
        arrays = [sample[name] for sample in samples]
        # Where a size is the same in all samples it is stated, as onnxruntime's shape inference may need it.
        dims = [
            first if set(rest) <= {first} else None for first, *rest in zip(*(a.shape for a in arrays), strict=False)
        ]
        kind = onnx.helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, dims))
    for node in model.graph.node:
        node.input[:] = [new.get(name, name) for name in node.input]
    return replace(file, source=model.SerializeToString())
