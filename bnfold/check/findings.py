"""Comparisons of tensors, and the verdict that they add up to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnfold.algebra.precision import PRECISIONS
from bnfold.check.compare import Difference, difference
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
    differences: dict[Probe, Difference]
    samples: list[Feeds]
    remarks: tuple[str, ...] = ()
    culprits: tuple[Comparison, ...] = ()  # where to look for the cause of the failures

    @property
    def failures(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.passed]

    @property
    def blank(self) -> set[str]:
        """The tensors that were empty or all NaN."""
        return {probe.name for probe, found in self.differences.items() if not found.has_numbers}

    @property
    def is_informative(self) -> bool:
        """Something varies, and for an output that is empty or all NaN, something further in."""
        roles = {probe.role for probe, found in self.differences.items() if found.varies}
        outputs = (found for probe, found in self.differences.items() if probe.role == "output")
        return bool(roles if all(found.has_numbers for found in outputs) else roles - {"output"})

    @property
    def follows_inputs(self) -> bool:
        return any(found.varies and found.follows_inputs for found in self.differences.values())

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

    def report(self, is_convincing: bool) -> VerifyReport:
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
        if not is_convincing:
            reason = "the tensors compared were NaN, constant or empty; give real data with --inputs"
            return replace(report, verdict="could not verify", reason=reason)
        return report


def compare(
    probes: Iterable[Probe], samples: list[Feeds], wanted: Results, got: Results, tolerances: Mapping[str, float]
) -> Findings:
    comparisons, differences = [], {}
    for probe in probes:
        if probe.role != "noise":
            found = differences[probe] = difference([r[probe.name] for r in wanted], [r[probe.other] for r in got])
            comparisons.append(Comparison(probe.name, probe.role, found.error, tolerances[probe.name]))
    return Findings(comparisons, differences, samples)


def nudged(samples: list[Feeds], tolerance: float) -> list[Feeds]:
    """The samples with each number moved by one rounding step of the type that has this default tolerance."""
    step = max(np.finfo(p.dtype).eps for p in PRECISIONS.values() if p.tolerance <= tolerance)
    rng = np.random.default_rng(0)

    def nudge(array: Any) -> Any:
        if array.dtype.kind != "f":
            return array
        return np.asarray(array * (1 + float(step) * rng.choice([-1, 1], array.shape)), array.dtype)

    return [{name: nudge(array) for name, array in sample.items()} for sample in samples]
