"""Evidence for outputs that were empty, all zero, or decided by rounding.

A detector finds nothing in random pixels, and where its scores tie, rounding decides which boxes it returns. Either
way the nodes after its TopK or NonMaxSuppression, its tail, have not been checked. So both models are cut in front of
such operators. The cut tensors are compared, and then both tails read the same numbers there, and so select alike.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.baseline import Baseline
from bnfold.check.compare.comparison import Experiment, compare
from bnfold.check.compare.findings import Finding
from bnfold.check.outputs import Candidate
from bnfold.check.properties import TensorProperties
from bnfold.check.runtime import Feeds, LoadFailed, RunFailed, Tensors
from bnfold.reports.verify import Role
from bnfold.text import listing


def pair_cuts(
    properties: Mapping[str, TensorProperties], other_properties: Mapping[str, TensorProperties]
) -> dict[str, str]:
    """For each tensor that a discontinuous operator reads, its name in the other model: by name, or else by order."""
    own, others = _by_reader(properties), _by_reader(other_properties)
    pairs: dict[str, str] = {}
    for reader, names in own.items():
        twins = others[reader]
        if len(names) == len(twins) and set(names) != set(twins):
            pairs.update(zip(names, twins, strict=True))
        else:
            pairs.update((name, name) for name in names if name in twins)
    return pairs


def _by_reader(properties: Mapping[str, TensorProperties]) -> defaultdict[tuple[str, int], list[str]]:
    found = defaultdict(list)
    for name, each in properties.items():
        if each.discontinuous_reader:
            found[each.discontinuous_reader].append(name)
    return found


def settle(
    baseline: Baseline, candidate: Candidate, cuts: Iterable[str], findings: list[Finding], samples: Sequence[Feeds]
) -> list[Finding]:
    """The findings, with better ones for the inconclusive outputs where cutting at some of `cuts` gives any."""
    inconclusive = {finding.comparison.tensor: finding for finding in findings if finding.is_inconclusive}
    # After a selection NaN may stand for "nothing found". Elsewhere the model does not work on these inputs.
    outputs = [
        name for name, each in inconclusive.items() if baseline.properties[name].is_discontinuous or not each.is_nan
    ]
    upstream = set(baseline.program.subgraph(outputs).computed)
    cuts = [name for name in cuts if name in upstream and candidate.name(name) in candidate.program.computed]
    better: dict[str, Finding] = {}
    with suppress(LoadFailed, RunFailed):  # a tail may refuse numbers that its model would never give it
        for finding in _tail_findings(baseline, candidate, outputs, cuts, samples) if cuts else ():
            if not finding.is_inconclusive:
                better[finding.comparison.tensor] = finding
    kept = [each for each in findings if not (each.is_inconclusive and each.comparison.tensor in better)]
    return [*kept, *better.values()]


def _tail_findings(
    baseline: Baseline, candidate: Candidate, outputs: list[str], cuts: list[str], samples: Sequence[Feeds]
) -> Iterator[Finding]:
    def compared(roles: dict[str, Role], at_cuts: list[Tensors], numbers: str) -> list[Finding]:
        given = [sample | tensors for sample, tensors in zip(samples, at_cuts, strict=True)]
        tail = baseline.program.subgraph(roles, at_cuts[0])
        wanted, got = tail.run(given), candidate.run(roles, given, at_cuts[0])
        findings = compare(roles, wanted, got, baseline.tolerances, Experiment(tail, given, wanted))
        condition = f"with both models reading {numbers} for {listing([repr(name) for name in at_cuts[0]], 1)}"
        return [replace(each, condition=condition) if each.comparison.role == "output" else each for each in findings]

    at_cuts = baseline.program.subgraph(cuts).run(samples)
    roles: dict[str, Role] = {name: "output" if name in outputs else "head" for name in (*cuts, *outputs)}
    findings = compared(roles, at_cuts, "the original's numbers")
    if any(each.is_rough or not each.comparison.passed for each in findings if each.comparison.role == "head"):
        return  # the cut tensors were paired wrongly or differ, so nothing follows from the tails
    yield from findings

    roles = {finding.comparison.tensor: "output" for finding in findings if finding.is_inconclusive}
    filled = [name for name in cuts if all(each[name].size for each in at_cuts)]
    spread = [name for name in filled if not baseline.properties[name].sets_size]
    if roles and spread:
        rng = np.random.default_rng(0)
        at_cuts = [{name: _spread(rng, each[name]) for name in spread} for each in at_cuts]
        for finding in compared(roles, at_cuts, "the same random numbers"):
            yield replace(finding, follows_inputs=False)  # made-up numbers cannot show that


def _spread(rng: np.random.Generator, like: Array) -> Array:
    """Numbers of both signs and of sizes from 0.1 to 1000, so that some pass any usual threshold."""
    return np.asarray(rng.standard_normal(like.shape) * 10 ** rng.uniform(-1, 3, like.shape), like.dtype)
