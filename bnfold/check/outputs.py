"""Comparing a model's outputs from end to end: with the original's, or with what another program computed."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from bnfold.check.baseline import Baseline
from bnfold.check.compare.comparison import Experiment, compare
from bnfold.check.compare.findings import Finding, doubt, verdict
from bnfold.check.properties import Tolerances, properties_of
from bnfold.check.runtime import Feeds, LoadFailed, RunFailed, Runtime, Tensors
from bnfold.check.subgraphs import Program
from bnfold.check.workers import HALF_THE_CORES, Workers
from bnfold.errors import CouldNotVerify
from bnfold.files.load import ModelFile, reopen
from bnfold.graph.analysis import Analysis
from bnfold.reports.verify import Role, VerifyReport

# Among a thousand logits some are tiny by chance, and would call for a noise experiment every time. Other steps of
# each check judge the channels closely.
_CHANNEL_LEEWAY = 100
_FUSION_LEEWAY = 10  # times the tolerance, as the optimizer's fused kernels round differently


@dataclass(frozen=True)
class Candidate:
    """The model that is compared with the original. It takes and gives tensors by the original's names."""

    file: ModelFile
    runtime: Runtime
    names: Mapping[str, str] = field(default_factory=dict)  # its own names for them, where these differ

    @cached_property
    def program(self) -> Program:
        return Program(self.file, self.runtime)

    def name(self, name: str) -> str:
        return self.names.get(name, name)

    def renamed(self, samples: Sequence[Tensors]) -> list[Tensors]:
        return [{self.name(name): array for name, array in sample.items()} for sample in samples]

    def run(self, outputs: Collection[str], samples: Sequence[Tensors], cuts: Collection[str] = ()) -> list[Tensors]:
        """Compute any tensors. The `cuts` are read from the samples."""
        subgraph = self.program.subgraph(dict.fromkeys(map(self.name, outputs)), set(map(self.name, cuts)))
        return [{name: each[self.name(name)] for name in outputs} for each in subgraph.run(self.renamed(samples))]

    def run_file(self, outputs: Collection[str], samples: Sequence[Feeds], optimize: bool) -> list[Tensors]:
        """Load and run the very file, as its users will."""
        session = replace(self.runtime, optimize=optimize, threads=HALF_THE_CORES, pools_memory=False).open(self.file)
        return [{name: each[self.name(name)] for name in outputs} for each in map(session.run, self.renamed(samples))]


@contextmanager
def running_optimized(
    baseline: Baseline, candidate: Candidate, samples: Sequence[Feeds]
) -> Iterator[Callable[[], list[Tensors]]]:
    """A function that gives the candidate's outputs with the optimizer on. A small model is started right away."""
    run = partial(candidate.run_file, baseline.outputs, samples, optimize=True)
    with Workers(1) as workers:
        yield workers.submit(run).result if baseline.is_small else run


def compare_outputs(
    baseline: Baseline, samples: Sequence[Feeds], wanted: Sequence[Tensors], got: Sequence[Tensors]
) -> list[Finding]:
    roles: dict[str, Role] = dict.fromkeys(baseline.outputs, "output")
    tolerances = replace(baseline.tolerances, channel_leeway=_CHANNEL_LEEWAY)
    return compare(roles, wanted, got, tolerances, Experiment(baseline.program.subgraph(roles), samples, wanted))


def compare_optimized(
    baseline: Baseline,
    candidate: Candidate,
    samples: Sequence[Feeds],
    wanted: Sequence[Tensors],
    optimized: Callable[[], list[Tensors]],
) -> list[Finding] | None:
    """Compare the outputs with onnxruntime's optimizer on. Raises RunFailed if only the original runs that way.

    None if that settles nothing: the model is random, the miss is slight, or the optimizer changes the original too.
    """
    try:
        got = optimized()
    except (LoadFailed, RunFailed) as failure:
        candidate.run_file(baseline.outputs, samples, optimize=False)  # if this fails too, it is the plainer error
        if _optimized_original(baseline, samples) is None:
            return None
        raise RunFailed(f"with its optimizer on, {failure}") from None
    if baseline.program.is_random:  # the file's random nodes have no seeds
        return None
    findings = compare_outputs(baseline, samples, wanted, got)
    failed = [finding.comparison for finding in findings if not finding.comparison.passed]
    if not failed:
        return findings
    default = replace(baseline.tolerances, explicit=None)
    if all(each.error <= _FUSION_LEEWAY * max(each.tolerance, default.of(each.tensor)) for each in failed):
        return None
    own = _optimized_original(baseline, samples)
    return findings if own and verdict(compare_outputs(baseline, samples, wanted, own), samples) else None


def _optimized_original(baseline: Baseline, samples: Sequence[Feeds]) -> list[Tensors] | None:
    try:
        return Candidate(baseline.file, baseline.runtime).run_file(baseline.outputs, samples, optimize=True)
    except (LoadFailed, RunFailed):
        return None


def check_against(
    file: ModelFile, samples: list[Feeds], expected: list[Tensors], tolerance: float | None = None
) -> VerifyReport:
    """Compare a model's outputs with those of another program, such as PyTorch. The noise experiment uses the model."""
    model = reopen(file).model
    tolerances = Tolerances(properties_of(model, Analysis(model)), tolerance)
    roles: dict[str, Role] = dict.fromkeys(expected[0], "output")
    del model  # onnxruntime is about to need the memory
    try:
        got = list(map(Runtime().open(file).run, samples))
        whole = Program(file, Runtime()).subgraph(roles)
        # The experiment seeds the random nodes, so its run without noise must be seeded too.
        plain = whole.run(samples) if whole.program.is_random else got
        findings = compare(roles, expected, got, tolerances, Experiment(whole, samples, plain))
    except CouldNotVerify as failure:
        return VerifyReport("different" if isinstance(failure, RunFailed) else "could not verify", str(failure))
    return verdict(findings, samples, doubt(findings, is_strict=False))
