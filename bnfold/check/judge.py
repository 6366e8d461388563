"""Runs two models, one after the other, and gives the verdict."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from bnfold.check.compare import difference
from bnfold.check.inputs import Feeder
from bnfold.check.probes import DEFAULT_TOLERANCE, Probe, final_heads, tolerances, unsteady
from bnfold.check.runtime import Feeds, RunFailed, Runtime
from bnfold.errors import CheckFailed
from bnfold.graph.facts import Facts
from bnfold.graph.loading import Document, ModelFile
from bnfold.reports import Comparison, VerifyReport

_log = logging.getLogger("bnfold")

Results = list[dict[str, Any]]  # for each sample, the tensors by name


@dataclass(frozen=True)
class Findings:
    comparisons: list[Comparison]
    blank: list[str]  # tensors that were empty or all NaN
    informative: bool
    samples: list[Feeds]
    remark: str | None = None

    @property
    def failures(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.passed]

    def report(self, running_is_enough: bool = False) -> VerifyReport:
        report = VerifyReport(
            "equivalent",
            self.remark,
            max(self.comparisons, key=lambda c: c.error / (c.tolerance or DEFAULT_TOLERANCE), default=None),
            tensors_compared=len(self.comparisons),
            input_shapes=tuple({name: array.shape for name, array in sample.items()} for sample in self.samples),
        )
        if self.failures:
            first, largest = self.failures[0], max(comparison.error for comparison in self.comparisons)
            passing = float(f"{largest * 1.05:.1e}") if np.isfinite(largest) else None
            amount = f"by {first.error:.1e}" if np.isfinite(first.error) else "in shape, in NaNs or in exact values"
            advice = f"--tolerance {passing:.1e} would pass" if passing else "no tolerance would pass"
            reason = (
                f"'{first.tensor}' is the first tensor that differs, {amount} (tolerance {first.tolerance:g}); {advice}"
            )
            return replace(report, verdict="different", reason=reason, first_mismatch=first, passing_tolerance=passing)
        if not (self.informative or running_is_enough):
            reason = "every tensor compared was NaN, constant or empty; give real data with --inputs"
            return replace(report, verdict="could not verify", reason=reason)
        return report


def compare(
    probes: Sequence[Probe],
    samples: list[Feeds],
    wanted: Results,
    got: Results,
    limits: dict[str, float],
    robust: Collection[str] = (),
) -> Findings:
    comparisons, blank, informative = [], [], False
    for probe in probes:
        if probe.role != "noise":
            found = difference([r[probe.name] for r in wanted], [r[probe.other] for r in got], probe.name in robust)
            comparisons.append(Comparison(probe.name, probe.role, found.error, limits[probe.name]))
            blank += [] if found.has_numbers else [probe.name]
            informative |= found.varies
    return Findings(comparisons, blank, informative, samples)


class Judge:
    """What checking needs to know of the original. It is taken before the graph is edited."""

    def __init__(
        self,
        original: Document,
        other: Document,
        facts: Facts,
        feeder: Feeder,
        runtime: Runtime,
        tolerance: float | None,
    ) -> None:
        graph = original.model.graph
        self._file, self._feeder, self._runtime = original.file, feeder, runtime
        self._outputs = [Probe(value.name or "", value.name or "", "output") for value in graph.outputs]
        self._heads = final_heads(graph, other.model.graph, facts)
        self._unsteady = list(unsteady(graph, facts))
        defaults = tolerances(graph, facts)
        self._limits = {
            name: own or DEFAULT_TOLERANCE if tolerance is None else tolerance for name, own in defaults.items()
        }

    def check(
        self, file: ModelFile, names: Collection[str | None], boundaries: Sequence[str] = (), finite: Sequence[str] = ()
    ) -> Findings:
        """Compare with a model that has the tensors `names`, and in which those of `finite` must not overflow."""
        heads = [probe for probe in self._heads if probe.other in names]
        probes = [Probe(name, name, "boundary") for name in boundaries] + heads + self._outputs
        findings = self._run(file, probes, [], finite)
        findings = replace(findings, blank=sorted(set(findings.blank) & set(boundaries)))
        pins = [probe for probe in heads + self._unsteady if probe.other in names and probe not in self._outputs]
        if not (findings.failures and pins):
            return findings
        # A head can turn rounding into a large difference. So compare what goes into it, more strictly,
        # and then go on from the original's numbers, which checks the head and what follows by themselves.
        second = self._run(file, probes, pins, finite)
        if not second.failures:
            return replace(
                second,
                blank=findings.blank,
                remark="the outputs differ only by what a head, a quantiser or chance makes of rounding",
            )
        return findings if second.failures[0].tensor == findings.failures[0].tensor else second

    def _run(self, file: ModelFile, probes: list[Probe], pins: list[Probe], finite: Sequence[str]) -> Findings:
        order = {name: position for position, name in enumerate(self._limits)}
        probes = sorted({probe.name: probe for probe in pins + probes}.values(), key=lambda probe: order[probe.name])
        outputs = {probe.name for probe in self._outputs}
        _log.info("running the original")
        samples, wanted = self._feeder.first_working(self._runtime.open(self._file, {p.name for p in probes} - outputs))
        fed = [
            sample | {_pinned(p.other): result[p.name] for p in pins}
            for sample, result in zip(samples, wanted, strict=True)
        ]
        _log.info("running the other model")
        session = self._runtime.open(_pin(file, pins, wanted[0]), {*(p.other for p in probes), *finite} - outputs)
        try:
            got = [session.run(sample) for sample in fed]
        except RunFailed as failure:
            raise CheckFailed(f"{failure}, on inputs that the original accepts") from None
        findings = compare(probes, samples, wanted, got, self._limits, robust={probe.name for probe in pins})
        overflowing = [name for name in finite if any(np.isinf(result[name]).any() for result in got)]
        return replace(
            findings,
            comparisons=[Comparison(name, "boundary", np.inf, 0.0) for name in overflowing] + findings.comparisons,
        )


def _pinned(name: str) -> str:
    return f"{name} (from the original)"


def _pin(file: ModelFile, pins: list[Probe], example: dict[str, Any]) -> ModelFile:
    """The model with the readers of some tensors reading new inputs instead."""
    if not pins:
        return file
    model = onnx.ModelProto.FromString(file.data)
    types = {probe.other: onnx.helper.np_dtype_to_tensor_dtype(example[probe.name].dtype) for probe in pins}
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(_pinned(name), kind, None) for name, kind in types.items()
    )
    for node in model.graph.node:
        node.input[:] = [_pinned(name) if name in types else name for name in node.input]
    return replace(file, data=model.SerializeToString())
