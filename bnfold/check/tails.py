"""Evidence for outputs that were empty, all zero, or decided by rounding.

A detector finds nothing in random pixels, and where its scores tie, rounding decides which boxes it returns. Either
way the nodes after its TopK or NonMaxSuppression, its tail, have not been checked. So both models are cut in front of
such operators. The cut tensors are compared, and then both tails read the same numbers there, and so select alike.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from bnfold.check.baseline import Baseline
from bnfold.check.compare import Experiment, compare
from bnfold.check.compare.findings import Finding
from bnfold.check.runtime import Feeds, LoadFailed, RunFailed, Tensors
from bnfold.check.runtime.pieces import Program
from bnfold.check.traits import Traits
from bnfold.reports.verify import Role


def pair_cuts(traits: Mapping[str, Traits], other_traits: Mapping[str, Traits]) -> dict[str, str]:
    """For each tensor that a discontinuous operator reads, its name in the other model: by name, or else by order."""
    own, others = _by_reader(traits), _by_reader(other_traits)
    pairs: dict[str, str] = {}
    for reader, names in own.items():
        twins = others[reader]
        if len(names) == len(twins) and set(names) != set(twins):
            pairs.update(zip(names, twins, strict=True))
        else:
            pairs.update((name, name) for name in names if name in twins)
    return pairs


def _by_reader(traits: Mapping[str, Traits]) -> defaultdict[tuple[str, int], list[str]]:
    found = defaultdict(list)
    for name, each in traits.items():
        if each.discontinuous_reader:
            found[each.discontinuous_reader].append(name)
    return found


@dataclass(frozen=True)
class Tails:
    baseline: Baseline
    other: Program
    cuts: Mapping[str, str]  # where the original may be cut, and the same tensors in the other model
    twins: Mapping[str, str]  # the other model's names for inputs and outputs, where they differ

    def settle(self, findings: Sequence[Finding], samples: Sequence[Feeds]) -> list[Finding]:
        """The findings, with better ones for the inconclusive outputs where cutting gives any."""
        outputs = [finding.comparison.tensor for finding in findings if finding.is_inconclusive]
        upstream = set(self.baseline.program.piece(outputs).computed)
        cuts = [name for name, twin in self.cuts.items() if name in upstream and twin in self.other.computed]
        found: list[Finding] = []
        if cuts:
            with suppress(LoadFailed, RunFailed):  # a tail may refuse numbers that are not its model's own
                self._compare_tails(outputs, cuts, samples, found)
        better = {finding.comparison.tensor: finding for finding in found}
        kept = [each for each in findings if not (each.is_inconclusive and each.comparison.tensor in better)]
        return [*kept, *better.values()]

    def _compare_tails(
        self, outputs: list[str], cuts: list[str], samples: Sequence[Feeds], found: list[Finding]
    ) -> None:
        at_cuts = self.baseline.program.piece(cuts).run(samples)
        roles: dict[str, Role] = {**dict.fromkeys(cuts, "head"), **dict.fromkeys(outputs, "output")}
        findings = self._compare(roles, samples, at_cuts, "the original's numbers")
        before = [finding for finding in findings if finding.comparison.role == "head"]
        if any(not finding.comparison.passed or finding.is_rough for finding in before):
            return  # these are not the same tensors, so nothing follows from the tails
        found += (finding for finding in findings if not finding.is_inconclusive)
        roles = {finding.comparison.tensor: "output" for finding in findings if finding.is_inconclusive}
        if roles:
            findings = self._compare(roles, samples, self._spread(at_cuts), "the same random numbers")
            # Made-up numbers say nothing about whether the model follows its inputs.
            found += (replace(finding, follows_inputs=False) for finding in findings if not finding.is_inconclusive)

    def _spread(self, at_cuts: Sequence[Tensors]) -> list[Tensors]:
        """Numbers of both signs and of sizes from 0.1 to 1000, so that some pass any usual threshold."""
        rng, spread = np.random.default_rng(0), []
        for tensors in at_cuts:
            drawn = {}
            for name, array in tensors.items():
                if array.size and not self.baseline.traits[name].sets_size:
                    numbers = rng.standard_normal(array.shape) * 10 ** rng.uniform(-1, 3, array.shape)
                    drawn[name] = np.asarray(numbers, array.dtype)
            spread.append(drawn)
        return [{name: drawn[name] for name in drawn if all(name in each for each in spread)} for drawn in spread]

    def _compare(
        self, roles: Mapping[str, Role], samples: Sequence[Feeds], at_cuts: Sequence[Tensors], source: str
    ) -> list[Finding]:
        cuts: Collection[str] = at_cuts[0].keys()
        twins = {name: self.cuts.get(name) or self.twins.get(name, name) for name in (*roles, *cuts, *samples[0])}
        twins |= {name: twin for name, twin in self.twins.items() if name in twins}
        given = [sample | tensors for sample, tensors in zip(samples, at_cuts, strict=True)]
        tail = self.baseline.program.piece(roles, cuts)
        other_tail = self.other.piece(dict.fromkeys(twins[name] for name in roles), {twins[name] for name in cuts})
        wanted = tail.run(given)
        results = other_tail.run([{twins[name]: array for name, array in each.items()} for each in given])
        got = [{name: result[twins[name]] for name in roles} for result in results]
        findings = compare(roles, wanted, got, self.baseline.tolerances, Experiment(tail, given, wanted))
        last = next(reversed(list(cuts)), "")
        more = f" and {len(cuts) - 1} more" if len(cuts) > 1 else ""
        condition = f"with both models reading {source} for '{last}'{more}"
        return [replace(each, condition=condition) if each.comparison.role == "output" else each for each in findings]
