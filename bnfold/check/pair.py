"""Checking two models that may have nothing in common but their inputs and outputs."""

from collections.abc import Callable
from dataclasses import replace

from bnfold.check.baseline import Baseline, Checking
from bnfold.check.compare.comparison import Experiment, compare
from bnfold.check.compare.findings import doubt, verdict
from bnfold.check.coverage import coverage
from bnfold.check.inputs.feeder import Sample
from bnfold.check.inputs.hints import thresholds
from bnfold.check.interface import check_overridable, pair_inputs, pair_outputs
from bnfold.check.logits import pair_logits
from bnfold.check.outputs import Candidate, compare_optimized, running_optimized
from bnfold.check.properties import properties_of
from bnfold.check.runtime import Feeds, Tensors
from bnfold.check.tails import pair_cuts, settle
from bnfold.files.load import Document
from bnfold.graph.analysis import Analysis
from bnfold.reports.verify import Role, VerifyReport
from bnfold.text import listing

# A tolerance is advised only up to this many times the default of the coarsest type in either model,
_MOST_ROUNDING = 10
_HIGHEST_ADVICE = 5e-2  # and never above this.


class Pair:
    """Two models, ready to be compared. Raises CheckFailed if their inputs or outputs do not match.

    The parsed graphs are not kept, as onnxruntime will need their memory.
    """

    def __init__(self, first: Document, second: Document, checking: Checking, by_position: bool) -> None:
        inputs = pair_inputs(first.model, second.model, by_position)
        check_overridable(first.model, second.model)
        outputs = pair_outputs(first.model, second.model, by_position)
        analysis, twins = Analysis(second.model), {value.name: value for value in second.model.graph.inputs}
        levels = {name: list(thresholds(twins[twin], analysis)) for name, twin in inputs.items()}
        self._baseline = Baseline(first, Analysis(first.model), checking, thorough=True, more_thresholds=levels)

        own, other = self._baseline.properties, properties_of(second.model, analysis)
        logits = pair_logits(first.model.graph, second.model.graph, own, other)
        self._cuts = pair_cuts(own, other) | {name: twin for name, twin in logits.items() if name not in outputs}
        self._candidate = Candidate(second.file, checking.runtime, self._cuts | inputs | outputs)
        compared = [name for name in (*own, *outputs) if name in logits or name in outputs]  # in graph order
        self._roles: dict[str, Role] = {name: "output" if name in outputs else "head" for name in compared}
        self._coarsest = max((each.tolerance for each in (*own.values(), *other.values())), default=0.0)

    def check(self) -> VerifyReport:
        return self._baseline.on_samples(self._check)

    def _check(self, accepted: list[Sample]) -> VerifyReport:
        samples = [sample.feeds for sample in accepted]
        with running_optimized(self._baseline, self._candidate, samples[:2]) as optimized:
            return self._compare(samples, optimized)

    def _compare(self, samples: list[Feeds], optimized: Callable[[], list[Tensors]]) -> VerifyReport:
        baseline, candidate = self._baseline, self._candidate
        whole = baseline.program.subgraph(self._roles)
        wanted, got = whole.run(samples), candidate.run(self._roles, samples)
        experiment = Experiment(whole, samples, wanted)
        findings = compare(self._roles, wanted, got, baseline.tolerances, experiment)

        if failures := [finding.comparison.error for finding in findings if not finding.comparison.passed]:
            report, passing = verdict(findings, samples), float(f"{max(failures) * 1.05:.1e}")
            wider = replace(baseline.tolerances, explicit=passing)
            could_be_rounding = passing <= min(_MOST_ROUNDING * self._coarsest, _HIGHEST_ADVICE)
            if could_be_rounding and verdict(compare(self._roles, wanted, got, wider, experiment), samples):
                reason = f"{report.reason}; that could be rounding, and --tolerance {passing:.1e} would pass"
                return replace(report, reason=reason, passing_tolerance=passing)
            return report

        report = verdict(compare_optimized(baseline, candidate, samples[:2], wanted[:2], optimized) or [], samples)
        if not report:
            return replace(report, reason=f"with onnxruntime's optimizer on, {report.reason}")
        findings = settle(baseline, candidate, self._cuts, findings, samples)
        return verdict(findings, samples, doubt(findings), self._unreached(samples))

    def _unreached(self, samples: list[Feeds]) -> list[str]:
        own = coverage(self._baseline.program, samples)
        other = coverage(self._candidate.program, self._candidate.renamed(samples))
        missed = dict.fromkeys(place for place, ran in (*own.items(), *other.items()) if not ran)
        outermost = [str(place) for place in missed if place.outer not in missed]
        return [f"no sample reached {listing(outermost, 1)}; to compare there too, give --inputs"] if outermost else []
