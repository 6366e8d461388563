"""Checking a rewritten model: each rewrite by itself, and then the whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.check.baseline import Baseline
from bnfold.check.blame import Fault
from bnfold.check.boundaries import Boundaries
from bnfold.check.branches import coverage
from bnfold.check.compare import Experiment, compare
from bnfold.check.difference import as_array
from bnfold.check.findings import Finding, verdict
from bnfold.check.inputs import Sample
from bnfold.check.pieces import Program
from bnfold.check.runtime import LoadFailed, Tensors
from bnfold.errors import CheckFailed
from bnfold.files.load import ModelFile
from bnfold.graph.history import Rewrite
from bnfold.reports import VerifyReport
from bnfold.reports.verify import Role

_STRETCH_BYTES = 2**25  # of boundaries, over all samples
# Each channel has passed at the boundaries. Of a thousand logits some are small by chance, and would each time
# call for an experiment.
_CHANNEL_LEEWAY = 100


@dataclass(frozen=True)
class Result:
    report: VerifyReport
    faults: Sequence[Fault] = ()


def check(baseline: Baseline, file: ModelFile, rewrites: Sequence[Rewrite], boundaries: Boundaries) -> Result:
    """Raises CouldNotVerify if the original does not run."""
    try:
        return baseline.on_samples(lambda samples: _Check(baseline, file, rewrites, boundaries, samples).run())
    except (CheckFailed, LoadFailed) as failure:
        _ = baseline.accepted_samples
        return Result(VerifyReport.of(failure), [Fault(f"broke the model ({failure})", rewrites)])


class _Check:
    def __init__(
        self,
        baseline: Baseline,
        file: ModelFile,
        rewrites: Sequence[Rewrite],
        boundaries: Boundaries,
        samples: list[Sample],
    ) -> None:
        self._baseline, self._file, self._samples = baseline, file, [sample.feeds for sample in samples]
        self._usual = [number for number, sample in enumerate(samples) if not sample.is_extreme] or [0]
        self._rewrites, self._boundaries = rewrites, boundaries
        self._shared = set(baseline.outputs)
        self._ends: list[Tensors] = [{} for _ in samples]
        self._faults: list[Fault] = []

    def run(self) -> Result:
        inner = list(self._each_alone()) if self._rewrites else []
        for comparison in (finding.comparison for finding in inner if not finding.comparison.passed):
            reason = f"failed its check at '{comparison.tensor}', with an error of {comparison.error:.1e}"
            self._blame(comparison.tensor, reason)
        if self._faults:
            return Result(verdict(inner, self._samples), self._faults)
        findings = inner + self._end_to_end()
        if not (report := verdict(findings, self._samples)):
            # The least exact rewrites are the first to go.
            worst = sorted(inner, key=lambda finding: -finding.comparison.error)
            suspects = [r for finding in worst for r in self._suspects(finding.comparison.tensor)]
            return Result(
                report,
                [
                    Fault(
                        "passes alone, but not together with the other rewrites",
                        list({r.id: r for r in suspects}.values()),
                    )
                ],
            )
        if self._rewrites and all(finding.is_blank for finding in findings):
            doubt = "the tensors compared were NaN or empty; give real data with --inputs"
            return Result(verdict(findings, self._samples, doubt))
        self._find_unchecked(inner)
        return Result(report, self._faults)

    def _each_alone(self) -> Iterator[Finding]:
        """Fed with the original's numbers, each rewrite answers for its own error alone."""
        baseline, traits = self._baseline, self._baseline.traits
        original, other = baseline.program, Program(self._file, baseline.runtime)
        self._shared |= {n for n in (*other.computed, *other.weights) if n in original.computed and traits[n].is_array}
        given = {name for name in self._shared if not traits[name].is_constant and traits[name].is_array}
        pieces = [other.piece(names, given) for names in self._stretches()]
        steps = [[*piece.outputs, *piece.inputs] for piece in pieces]
        # onnxruntime computes float16 in float32 on a CPU, so an overflow shows only in a tensor that is fetched.
        has_half = any(each.dtype == ir.DataType.FLOAT16 for each in traits.values())
        watched = {value.name: rewrite for rewrite in self._rewrites if has_half for value in rewrite.rescaled}
        run = original.run_in_steps(self._samples, [*steps, baseline.outputs], lambda name: traits[name].is_array)
        for piece, wanted in zip(pieces, run, strict=False):
            rescaled = [name for name in piece.computed if name in watched and name not in self._shared]
            got = piece.with_outputs(rescaled).run(wanted)
            own = original.piece(piece.outputs, set(piece.inputs))
            roles: dict[str, Role] = dict.fromkeys(piece.outputs, "boundary")
            yield from compare(roles, wanted, got, baseline.tolerances, Experiment(own, wanted, wanted))
            for name in rescaled:
                if any(
                    _overflows(b[name], [a[n] for n in (*piece.inputs, *piece.outputs)])
                    for a, b in zip(wanted, got, strict=True)
                ):
                    self._faults.append(Fault("failed its check by overflowing float16", [watched[name]]))
            del got
        self._ends = next(run)

    def _stretches(self) -> Iterator[list[str]]:
        """The boundaries in the original's order, in groups that are small enough to hold at once."""
        traits, boundaries = self._baseline.traits, set(self._boundaries.of(self._rewrites, self._shared))
        arrays = [max(sample.values(), key=np.size, default=np.empty(1)) for sample in self._samples]
        stretch, total = [], 0
        for name in (name for name in traits if name in boundaries):
            shape = traits[name].shape
            known = math.prod(dim for dim in shape or () if isinstance(dim, int))
            is_open = shape is None or not all(isinstance(dim, int) for dim in shape[1:])
            # Where sizes are open, they are taken to be as large as the input's.
            total += 4 * known * sum(a.size if is_open else max(a.shape[:1], default=1) for a in arrays)
            stretch.append(name)
            if total >= _STRETCH_BYTES:
                yield stretch
                stretch, total = [], 0
        yield stretch

    def _end_to_end(self) -> list[Finding]:
        """Extreme samples are left aside, since a whole network can amplify their rounding without bound."""
        baseline, samples = self._baseline, [self._samples[number] for number in self._usual]
        whole = baseline.program.piece(baseline.outputs)
        wanted = [self._ends[number] for number in self._usual] if self._rewrites else whole.run(samples)
        tolerances = replace(baseline.tolerances, channel_leeway=_CHANNEL_LEEWAY)
        roles: dict[str, Role] = dict.fromkeys(baseline.outputs, "output")
        experiment = Experiment(whole, samples, wanted)
        got = baseline.run_as_users_will(self._file, samples, {})
        findings = compare(roles, wanted, got, tolerances, experiment)
        if all(finding.comparison.passed for finding in findings):
            return findings
        # The optimiser rounds in its own ways, and the file's random numbers are not the baseline's.
        got = Program(self._file, baseline.runtime).piece(baseline.outputs).run(samples)
        return compare(roles, wanted, got, tolerances, experiment)

    def _find_unchecked(self, inner: list[Finding]) -> None:
        for name in (finding.comparison.tensor for finding in inner if finding.is_blank):
            if self._baseline.traits[name].is_data:
                self._blame(name, f"could not be checked: '{name}' was NaN or empty, so give --inputs", blames_all=True)
        places = [(rewrite, place) for rewrite in self._rewrites for place in self._boundaries.places(rewrite)]
        reached = coverage(self._baseline.program, self._samples) if places else {}
        for rewrite, place in places:
            if not reached.get(place):
                reason = "could not be checked: no sample reached its branch, so give --inputs"
                self._faults.append(Fault(reason, [rewrite], blames_all=True))

    def _blame(self, tensor: str, reason: str, blames_all: bool = False) -> None:
        self._faults.append(Fault(reason, self._suspects(tensor), blames_all))

    def _suspects(self, tensor: str) -> list[Rewrite]:
        return self._boundaries.suspects(tensor, self._rewrites, self._shared)


def _overflows(array: Array, around: list[Array]) -> bool:
    """Whether a tensor is infinite, where those around it in the original are not."""
    return bool(np.isinf(array).any()) and all(np.isfinite(as_array(each)).all() for each in around)
