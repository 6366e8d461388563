"""Running another model's very file as its users will, with onnxruntime's optimizer on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bnfold.check.baseline import Baseline
from bnfold.check.compare import Experiment, compare
from bnfold.check.compare.findings import Finding
from bnfold.check.runtime import Feeds, LoadFailed, RunFailed, Tensors
from bnfold.files.load import ModelFile
from bnfold.reports.verify import Role

# Each channel is judged closely elsewhere. Of a thousand logits some are small by chance, and would call for an
# experiment every time.
_CHANNEL_LEEWAY = 100
_BEYOND_FUSION = 10  # times the tolerance, as fused kernels round in their own ways


def compare_outputs(
    baseline: Baseline, samples: Sequence[Feeds], wanted: Sequence[Tensors], got: Sequence[Tensors]
) -> list[Finding]:
    roles: dict[str, Role] = dict.fromkeys(baseline.outputs, "output")
    tolerances = replace(baseline.tolerances, channel_leeway=_CHANNEL_LEEWAY)
    return compare(roles, wanted, got, tolerances, Experiment(baseline.program.piece(roles), samples, wanted))


def compare_optimized(
    baseline: Baseline,
    file: ModelFile,
    samples: Sequence[Feeds],
    wanted: Sequence[Tensors],
    inputs: Mapping[str, str] = {},
    outputs: Mapping[str, str] = {},
) -> list[Finding] | None:
    """None if the run settles nothing: the model is random, the miss is slight, or the original fares no better.

    `inputs` and `outputs` give the other model's names, where they differ. Raises RunFailed if it does not run.
    """
    runtime = replace(baseline.runtime, optimize=True, pools_memory=False)

    def of_original() -> list[Tensors] | None:
        try:
            return list(map(runtime.open(baseline.file).run, samples))
        except (LoadFailed, RunFailed):
            return None

    feeds = [{inputs.get(name, name): array for name, array in sample.items()} for sample in samples]
    try:
        results = list(map(runtime.open(file).run, feeds))
    except (LoadFailed, RunFailed) as failure:
        list(map(baseline.runtime.open(file).run, feeds))  # a failure with it off too is the plainer one to report
        if of_original() is None:
            return None
        raise RunFailed(f"with its optimizer on, {failure}") from None
    if baseline.program.is_random:  # only pieces draw the same numbers
        return None
    got = [{name: result[outputs.get(name, name)] for name in baseline.outputs} for result in results]
    findings = compare_outputs(baseline, samples, wanted, got)
    if not (failed := [finding.comparison for finding in findings if not finding.comparison.passed]):
        return findings
    usual = replace(baseline.tolerances, explicit=None)
    if all(each.error <= _BEYOND_FUSION * max(each.tolerance, usual.of(each.tensor)) for each in failed):
        return None
    own = of_original()
    is_fair = own and all(finding.comparison.passed for finding in compare_outputs(baseline, samples, wanted, own))
    return findings if is_fair else None
