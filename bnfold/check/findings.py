"""Comparisons of tensors, and the verdict that they add up to."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnfold.algebra.precision import PRECISIONS
from bnfold.check.compare import difference
from bnfold.check.probes import Probe
from bnfold.check.runtime import Feeds
from bnfold.reports import Comparison, VerifyReport

Results = list[dict[str, Any]]  # for each sample, the tensors by name

_NOISE_MARGIN = 4
_MOST_NOISE = 100  # times the default tolerance
_HIGHEST_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Findings:
    comparisons: list[Comparison]
    blank: frozenset[str]  # tensors that were empty or all NaN
    informative: bool
    samples: list[Feeds]
    remarks: tuple[str, ...] = ()
    culprits: tuple[Comparison, ...] = ()  # where to look for the cause of the failures

    @property
    def failures(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.passed]

    def allowing_for(self, noise: "Findings", capped: bool = True) -> "Findings":
        """Excuse what the original does to itself, when its inputs move by one rounding step.

        The allowance is `capped` where it is the only evidence.
        """
        own = {comparison.tensor: comparison.error for comparison in noise.comparisons}

        def widened(c: Comparison) -> Comparison:
            cap = min(_MOST_NOISE * c.tolerance, _HIGHEST_TOLERANCE) if capped else np.inf
            allowed = min(_NOISE_MARGIN * own[c.tensor], cap)
            return replace(c, tolerance=allowed) if c.tolerance < c.error <= allowed and own[c.tensor] < np.inf else c

        comparisons = list(map(widened, self.comparisons))
        remarks = tuple(
            f"the model amplifies rounding: one rounding step in its inputs moves '{new.tensor}' by"
            f" {own[new.tensor]:.1e}, so the tolerance there is {new.tolerance:.1e}"
            for old, new in zip(self.comparisons, comparisons, strict=True)
            if old != new
        )
        return replace(self, comparisons=comparisons, remarks=self.remarks + remarks[-1:])

    def report(self, running_is_enough: bool = False) -> VerifyReport:
        report = VerifyReport(
            "equivalent",
            "; ".join(self.remarks) or None,
            max(self.comparisons, key=lambda c: (not c.passed, c.error), default=None),
            tensors_compared=len(self.comparisons),
            input_shapes=tuple({name: array.shape for name, array in sample.items()} for sample in self.samples),
        )
        if self.failures:
            first, largest = self.failures[0], max(comparison.error for comparison in self.comparisons)
            passing = float(f"{largest * 1.05:.1e}") if np.isfinite(largest) else None
            amount = f"by {first.error:.1e}" if np.isfinite(first.error) else "in shape, type, NaNs or exact values"
            advice = f"--tolerance {passing:.1e} would pass" if passing else "no tolerance would pass"
            reason = f"the first tensor that differs is '{first.tensor}', {amount}; {advice}"
            return replace(report, verdict="different", reason=reason, first_mismatch=first, passing_tolerance=passing)
        if not (self.informative or running_is_enough):
            reason = "every tensor compared was NaN, constant or empty; give real data with --inputs"
            return replace(report, verdict="could not verify", reason=reason)
        return report


def compare(
    probes: Iterable[Probe],
    samples: list[Feeds],
    wanted: Results,
    got: Results,
    tolerances: Mapping[str, float],
    robust: Collection[str] = (),
) -> Findings:
    comparisons, blank, informative = [], set(), False
    for name, other, role in probes:
        if role != "noise":
            found = difference([result[name] for result in wanted], [result[other] for result in got], name in robust)
            comparisons.append(Comparison(name, role, found.error, tolerances[name]))
            blank |= set() if found.has_numbers else {name}
            informative |= found.varies
    return Findings(comparisons, frozenset(blank), informative, samples)


def nudged(samples: list[Feeds], tolerance: float) -> list[Feeds]:
    """The samples with each number moved by one rounding step of the type that has this default tolerance."""
    step = max(np.finfo(p.dtype).eps for p in PRECISIONS.values() if p.tolerance <= tolerance)
    rng = np.random.default_rng(0)

    def nudge(array: Any) -> Any:
        if array.dtype.kind != "f":
            return array
        return np.asarray(array * (1 + float(step) * rng.choice([-1, 1], array.shape)), array.dtype)

    return [{name: nudge(array) for name, array in sample.items()} for sample in samples]
