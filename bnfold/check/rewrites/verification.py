"""Checking a rewritten model: each rewrite by itself, and then the whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from bnfold.check.baseline import Baseline
from bnfold.check.compare.findings import Finding, doubt, verdict
from bnfold.check.coverage import coverage
from bnfold.check.inputs.feeder import Sample
from bnfold.check.outputs import Candidate, compare_optimized, compare_outputs, running_optimized
from bnfold.check.rewrites.cut_tensors import CutTensors
from bnfold.check.rewrites.partitions import compare_in_partitions
from bnfold.check.runtime import Feeds, LoadFailed, Tensors
from bnfold.check.subgraphs import Program
from bnfold.check.tails import settle
from bnfold.errors import CheckFailed, CouldNotVerify
from bnfold.files.load import ModelFile
from bnfold.graph.editing.history import Rewrite
from bnfold.reports import VerifyReport


@dataclass(frozen=True)
class Fault:
    """A reason to leave rewrites out."""

    reason: str  # completes "it ..."
    suspects: Sequence[Rewrite]  # the likeliest first
    blames_all: bool = False  # otherwise just one of the suspects is the cause


def check(
    baseline: Baseline, file: ModelFile, rewrites: Sequence[Rewrite], cut_tensors: CutTensors
) -> tuple[VerifyReport, list[Fault]]:
    """The verdict on a file, and the rewrites that should be left out of it."""
    try:
        return baseline.on_samples(partial(_check, baseline, file, rewrites, cut_tensors))
    except (CheckFailed, CouldNotVerify) as failure:
        is_ours = isinstance(failure, CheckFailed | LoadFailed) and baseline.runtime.loads(baseline.file)
        return VerifyReport.of(failure), [Fault(f"broke the model ({failure})", rewrites if is_ours else [])]


def _check(
    baseline: Baseline, file: ModelFile, rewrites: Sequence[Rewrite], cut_tensors: CutTensors, accepted: list[Sample]
) -> tuple[VerifyReport, list[Fault]]:
    # A deep network can amplify the rounding of an extreme sample without bound, so end to end those are left out.
    usual = [number for number, sample in enumerate(accepted) if not sample.is_extreme] or [0]
    samples, candidate = [sample.feeds for sample in accepted], Candidate(file, baseline.runtime)
    usual_samples = [samples[number] for number in usual]
    with running_optimized(baseline, candidate, usual_samples) as optimized:
        other = Program(file, baseline.runtime)
        is_converted = other.opset != baseline.program.opset
        shared = {name for name in (*other.computed, *other.weights) if name in baseline.program.computed}
        shared = {name for name in shared if baseline.properties[name].is_array} | set(baseline.outputs)
        suspects = partial(cut_tensors.suspects, rewrites=rewrites, shared=shared)

        # Each rewrite by itself. onnxruntime computes float16 in float32, so only a fetched tensor shows an overflow.
        has_half = any(each.dtype == ir.DataType.FLOAT16 for each in baseline.properties.values())
        watched = {str(value.name): rewrite for rewrite in rewrites if has_half for value in rewrite.rescaled}
        inner = compare_in_partitions(baseline, other, samples, shared, set(cut_tensors.of(rewrites, shared)), watched)
        del other  # onnxruntime may be about to load the whole file
        faults = [Fault("failed its check by overflowing float16", [watched[name]]) for name in set(inner.overflows)]
        for each in (finding.comparison for finding in inner.findings if not finding.comparison.passed):
            reason = f"failed its check at '{each.tensor}', with an error of {each.error:.1e}"
            faults.append(Fault(reason, suspects(each.tensor)))
        if faults:
            return verdict(inner.findings, samples), faults

        # All of them together.
        wanted = [inner.outputs[number] for number in usual]
        whole = _compare_whole(baseline, candidate, usual_samples, wanted, optimized)
    findings = inner.findings + whole
    blank_outputs = [finding for finding in whole if finding.needs_evidence and finding.is_blank]
    notes = [f"{each.lack}, so each rewrite before it was checked by itself" for each in blank_outputs if rewrites]
    report = verdict(findings, samples, notes=notes[:1])
    if not report:
        worst_first = sorted((finding.comparison for finding in inner.findings), key=lambda each: -each.error)
        ranked = {rewrite.id: rewrite for each in worst_first for rewrite in suspects(each.tensor)}
        return report, [Fault("passes alone, but not together with the other rewrites", [*ranked.values()])]

    # Whatever the samples gave no evidence for.
    if rewrites and all(finding.is_blank for finding in findings):
        return verdict(findings, samples, "the tensors compared were NaN or empty; give real data with --inputs"), []
    if blank_outputs and is_converted:  # a change of opset is not a rewrite, so only the outputs check it
        return verdict(findings, samples, doubt(blank_outputs)), []
    for name in (finding.comparison.tensor for finding in inner.findings if finding.is_blank):
        if baseline.properties[name].is_data:
            reason = f"could not be checked: '{name}' was NaN or empty, so give --inputs"
            faults.append(Fault(reason, suspects(name), blames_all=True))
    places = [cut_tensors.places(rewrite) for rewrite in rewrites]
    reached = coverage(baseline.program, samples) if any(places) else {}
    unreached = [rewrite for rewrite, own in zip(rewrites, places, strict=True) if not all(map(reached.get, own))]
    reason = "could not be checked: no sample reached its branch, so give --inputs"
    return report, [*faults, Fault(reason, unreached, blames_all=True)]


def _compare_whole(
    baseline: Baseline,
    candidate: Candidate,
    samples: list[Feeds],
    wanted: list[Tensors],
    optimized: Callable[[], list[Tensors]],
) -> list[Finding]:
    findings = compare_optimized(baseline, candidate, samples, wanted, optimized)
    if findings is None:
        findings = compare_outputs(baseline, samples, wanted, candidate.run(baseline.outputs, samples))
    cuts = [name for name, each in baseline.properties.items() if each.discontinuous_reader]
    return settle(baseline, candidate, cuts, findings, samples)
