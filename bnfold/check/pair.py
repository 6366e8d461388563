"""Checking two models that may have nothing in common but their inputs and outputs."""

from dataclasses import replace

from bnfold.check.baseline import Baseline, Checking
from bnfold.check.compare import Experiment, compare
from bnfold.check.compare.findings import Finding, doubt, verdict
from bnfold.check.heads import pair_heads
from bnfold.check.inputs import Sample
from bnfold.check.inputs.values import landmarks
from bnfold.check.interface import check_overridable, pair_inputs, pair_outputs
from bnfold.check.optimizer import compare_optimized
from bnfold.check.runtime.branches import coverage
from bnfold.check.runtime.pieces import Program
from bnfold.check.tails import Tails, pair_cuts
from bnfold.check.tolerance import Tolerances
from bnfold.check.traits import traits_of
from bnfold.files.load import Document
from bnfold.graph.analysis import Analysis
from bnfold.reports import VerifyReport
from bnfold.reports.verify import Role

_MOST_ROUNDING = 10  # times the default tolerance of the coarsest type in either model
_HIGHEST_ADVICE = 5e-2


class Pair:
    """It keeps no graphs, as onnxruntime will need the memory. Raises CheckFailed if the interfaces differ."""

    def __init__(self, first: Document, second: Document, checking: Checking, by_position: bool) -> None:
        self._inputs = pair_inputs(first.model, second.model, by_position)
        check_overridable(first.model, second.model)
        outputs = pair_outputs(first.model, second.model, by_position)
        analysis, twins = Analysis(second.model), {value.name: value for value in second.model.graph.inputs}
        marks = {name: list(landmarks(twins[twin], analysis)) for name, twin in self._inputs.items()}
        self._baseline = Baseline(first, Analysis(first.model), checking, thorough=True, more_landmarks=marks)
        traits, other_traits = self._baseline.traits, traits_of(second.model, analysis)
        names = pair_heads(first.model.graph, second.model.graph, traits, other_traits) | outputs
        self._names = {name: names[name] for name in (*traits, *outputs) if name in names}  # in the original's order
        self._cuts = pair_cuts(traits, other_traits) | {a: b for a, b in self._names.items() if a not in outputs}
        self._roles: dict[str, Role] = {name: "output" if name in outputs else "head" for name in self._names}
        self._coarsest = max((each.tolerance for each in (*traits.values(), *other_traits.values())), default=0.0)
        self._file = second.file

    def check(self) -> VerifyReport:
        return self._baseline.on_samples(self._check)

    def _check(self, accepted: list[Sample]) -> VerifyReport:
        samples = [sample.feeds for sample in accepted]
        baseline, other = self._baseline, Program(self._file, self._baseline.runtime)
        feeds = [{self._inputs[name]: array for name, array in sample.items()} for sample in samples]
        whole = baseline.program.piece(self._names)
        wanted = whole.run(samples)
        results = other.piece(dict.fromkeys(self._names.values())).run(feeds)
        got = [{name: result[twin] for name, twin in self._names.items()} for result in results]

        def judged(tolerances: Tolerances) -> list[Finding]:
            return compare(self._roles, wanted, got, tolerances, Experiment(whole, samples, wanted))

        findings = judged(baseline.tolerances)
        if failures := [finding.comparison.error for finding in findings if not finding.comparison.passed]:
            report, passing = verdict(findings, samples), float(f"{max(failures) * 1.05:.1e}")
            could_be_rounding = passing <= min(_MOST_ROUNDING * self._coarsest, _HIGHEST_ADVICE)
            if could_be_rounding and verdict(judged(Tolerances(baseline.traits, passing)), samples):
                reason = f"{report.reason}; that could be rounding, and --tolerance {passing:.1e} would pass"
                return replace(report, reason=reason, passing_tolerance=passing)
            return report
        optimized = compare_optimized(baseline, self._file, samples[:2], wanted[:2], self._inputs, self._names)
        if optimized and not (report := verdict(optimized, samples)):
            return replace(report, reason=f"with onnxruntime's optimizer on, {report.reason}")
        findings = Tails(baseline, other, self._cuts, self._inputs | self._names).settle(findings, samples)
        reached = [*coverage(baseline.program, samples).items(), *coverage(other, feeds).items()]
        missed = list(dict.fromkeys(place for place, ran in reached if not ran))
        missed = [place for place in missed if place.outer not in missed]
        more = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
        notes = [f"no sample reached {place}{more}; to compare there too, give --inputs" for place in missed[:1]]
        return verdict(findings, samples, doubt(findings), notes)
