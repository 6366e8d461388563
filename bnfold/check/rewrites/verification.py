"""Checking a rewritten model: each rewrite by itself, and then the whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from bnfold.check.baseline import Baseline
from bnfold.check.compare.findings import Finding, doubt, verdict
from bnfold.check.inputs import Sample
from bnfold.check.optimizer import compare_optimized, compare_outputs
from bnfold.check.rewrites.blame import Fault
from bnfold.check.rewrites.boundaries import Boundaries
from bnfold.check.rewrites.stretches import compare_in_stretches
from bnfold.check.runtime import Feeds, LoadFailed, Tensors
from bnfold.check.runtime.branches import coverage
from bnfold.check.runtime.pieces import Program
from bnfold.check.tails import Tails
from bnfold.errors import CheckFailed, CouldNotVerify
from bnfold.files.load import ModelFile
from bnfold.graph.editing.history import Rewrite
from bnfold.reports import VerifyReport


@dataclass(frozen=True)
class Result:
    report: VerifyReport
    faults: Sequence[Fault] = ()


def check(baseline: Baseline, file: ModelFile, rewrites: Sequence[Rewrite], boundaries: Boundaries) -> Result:
    """The verdict on a file, and the rewrites that should be left out of it."""
    try:
        return baseline.on_samples(partial(_check, baseline, file, rewrites, boundaries))
    except (CheckFailed, CouldNotVerify) as failure:
        is_ours = isinstance(failure, CheckFailed | LoadFailed) and baseline.runtime.loads(baseline.file)
        return Result(VerifyReport.of(failure), [Fault(f"broke the model ({failure})", rewrites if is_ours else [])])


def _check(
    baseline: Baseline, file: ModelFile, rewrites: Sequence[Rewrite], boundaries: Boundaries, accepted: list[Sample]
) -> Result:
    samples, other = [sample.feeds for sample in accepted], Program(file, baseline.runtime)
    shared = {name for name in (*other.computed, *other.weights) if name in baseline.program.computed}
    shared = {name for name in shared if baseline.traits[name].is_array} | set(baseline.outputs)
    # onnxruntime computes float16 in float32 on a CPU, so an overflow shows only in a tensor that is fetched.
    has_half = any(traits.dtype == ir.DataType.FLOAT16 for traits in baseline.traits.values())
    watched = {str(value.name): rewrite for rewrite in rewrites if has_half for value in rewrite.rescaled}
    inner = compare_in_stretches(baseline, other, samples, shared, set(boundaries.of(rewrites, shared)), watched)
    is_converted = other.opset != baseline.program.opset
    del other  # onnxruntime is about to load the whole file
    suspects = partial(boundaries.suspects, rewrites=rewrites, shared=shared)
    faults = [Fault("failed its check by overflowing float16", [watched[name]]) for name in set(inner.overflows)]
    faults += (
        Fault(f"failed its check at '{failed.tensor}', with an error of {failed.error:.1e}", suspects(failed.tensor))
        for finding in inner.findings
        if not (failed := finding.comparison).passed
    )
    if faults:
        return Result(verdict(inner.findings, samples), faults)

    # A whole network can amplify the rounding of an extreme sample without bound.
    usual = [number for number, sample in enumerate(accepted) if not sample.is_extreme] or [0]
    usual_samples = [samples[n] for n in usual]
    whole = _whole(baseline, file, usual_samples, [inner.outputs[n] for n in usual])
    if any(finding.is_inconclusive for finding in whole):
        cuts = {name: name for name, each in baseline.traits.items() if each.discontinuous_reader}
        whole = Tails(baseline, Program(file, baseline.runtime), cuts, {}).settle(whole, usual_samples)
    findings = inner.findings + whole
    unchecked = [finding for finding in whole if finding.needs_evidence and finding.is_blank]
    notes = [f"{finding.lack}, so each rewrite before it was checked by itself" for finding in unchecked[:1]]
    if not (report := verdict(findings, samples, notes=notes if rewrites else ())):
        worst = sorted((finding.comparison for finding in inner.findings), key=lambda each: -each.error)
        ranked = {rewrite.id: rewrite for each in worst for rewrite in suspects(each.tensor)}
        return Result(report, [Fault("passes alone, but not together with the other rewrites", [*ranked.values()])])
    if rewrites and all(finding.is_blank for finding in findings):
        return Result(
            verdict(findings, samples, "the tensors compared were NaN or empty; give real data with --inputs")
        )
    if unchecked and is_converted:  # no rewrite answers for a change of opset
        return Result(verdict(findings, samples, doubt(unchecked)))
    faults += (
        Fault(f"could not be checked: '{name}' was NaN or empty, so give --inputs", suspects(name), blames_all=True)
        for finding in inner.findings
        if finding.is_blank and baseline.traits[name := finding.comparison.tensor].is_data
    )
    return Result(report, [*faults, *_unreached(baseline, rewrites, boundaries, samples)])


def _whole(baseline: Baseline, file: ModelFile, samples: list[Feeds], wanted: list[Tensors]) -> list[Finding]:
    if findings := compare_optimized(baseline, file, samples, wanted):
        return findings
    got = Program(file, baseline.runtime).piece(baseline.outputs).run(samples)
    return compare_outputs(baseline, samples, wanted, got)


def _unreached(
    baseline: Baseline, rewrites: Sequence[Rewrite], boundaries: Boundaries, samples: list[Feeds]
) -> Iterator[Fault]:
    places = [(rewrite, boundaries.places(rewrite)) for rewrite in rewrites]
    reached = coverage(baseline.program, samples) if any(own for _, own in places) else {}
    if unchecked := [rewrite for rewrite, own in places if not all(map(reached.get, own))]:
        yield Fault("could not be checked: no sample reached its branch, so give --inputs", unchecked, blames_all=True)
