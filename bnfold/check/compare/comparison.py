"""The one comparison behind every verdict. A difference counts as rounding only if added noise does as much."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.compare.detections import in_same_order
from bnfold.check.compare.difference import Difference, mean_error
from bnfold.check.compare.findings import ROUGH, Finding
from bnfold.check.compare.noise import add_noise
from bnfold.check.properties import Tolerances
from bnfold.check.runtime import LoadFailed, RunFailed, Tensors
from bnfold.check.subgraphs import Subgraph
from bnfold.check.workers import two_at_a_time
from bnfold.reports.verify import Comparison, Role

_MARGIN = 4  # how many times further than noise a difference may go
_DRAWS = 16  # of noise, at most. About every second one breaks a tie the other way
# After this many draws, give up on a difference that is still this many times the effect of the noise.
_FEWEST_DRAWS, _HOPELESS = 3, 100
_WORTH_A_THREAD = 2**16  # numbers in a tensor. On smaller ones, threads only wait for the GIL


@dataclass(frozen=True)
class Experiment:
    """A subgraph of a model to add noise to, its inputs on each sample, and what it computes without the noise."""

    subgraph: Subgraph
    given: Sequence[Tensors]
    plain: Sequence[Tensors]


def compare(
    roles: Mapping[str, Role],
    wanted: Sequence[Tensors],
    got: Sequence[Tensors],
    tolerances: Tolerances,
    experiment: Experiment,
) -> list[Finding]:
    """Compare the tensors named in `roles`, over all samples."""

    def ordered(reference: Tensors, tensors: Tensors) -> Tensors:
        ends = {name: tensors[name] for name, role in roles.items() if role != "boundary"}
        return tensors | in_same_order(reference, ends, tolerances.properties)

    got = [ordered(*pair) for pair in zip(wanted, got, strict=True)]

    def pair_of(name: str) -> _Pair:
        return _Pair(name, roles[name], [each[name] for each in wanted], [each[name] for each in got], tolerances)

    is_large = sum(getattr(wanted[0][name], "size", 0) for name in roles) >= _WORTH_A_THREAD * len(roles)
    pairs = two_at_a_time(pair_of, list(roles)) if is_large else list(map(pair_of, roles))
    # A wide --tolerance, as for a float16 copy, calls for larger noise. That excuses more, so it is used only
    # if the tolerance also limits the error of every tensor.
    least = (tolerances.explicit or 0) / 2 * all(map(tolerances.is_binding, roles))
    for sample, (given, plain) in enumerate(zip(experiment.given, experiment.plain, strict=True)):
        for draw in range(_DRAWS):
            waiting = [pair for pair in pairs if pair.needs_draw(sample, draw)]
            if not waiting:
                break
            try:
                (noisy,) = experiment.subgraph.run([given], partial(add_noise, tolerances.properties, least, draw))
            except (LoadFailed, RunFailed):  # the noise may have changed a shape; this draw explains nothing
                continue
            noisy = ordered(plain, noisy)
            for pair in waiting:
                pair.observe(sample, plain[pair.name], noisy[pair.name])
    return [pair.finding() for pair in pairs]


class _Pair:
    """Two versions of a tensor, and what the experiment has explained of their difference so far."""

    def __init__(self, name: str, role: Role, wanted: list[Any], got: list[Any], tolerances: Tolerances) -> None:
        self.name, self._role, self._wanted = name, role, wanted
        self._tolerance, self._is_discontinuous = tolerances.of(name), tolerances.properties[name].is_discontinuous
        properties = tolerances.properties[name]
        self._needs_evidence = role == "output" and properties.is_data and 0 not in (properties.shape or ())
        self._difference = Difference(wanted, got, is_inner=role == "boundary")
        # Like the errors, these have a row for each sample, and columns for the whole tensor and each channel.
        self._over = self._difference.errors > self._tolerance * tolerances.channel_leeway
        self._over[:, 0] = self._difference.errors[:, 0] > self._tolerance
        self._is_over = bool(self._over.any())
        self._is_final = tolerances.is_binding(name) and self._over[:, 0].any()
        self._means = np.zeros(len(wanted))
        for sample in np.flatnonzero(self._over.any(axis=1)):
            self._means[sample] = mean_error(wanted[sample], got[sample])
        self._is_drowned = self._over[:, 0] & (self._means > ROUGH)
        self._moved, self._moved_means = np.zeros_like(self._difference.gaps), np.zeros(len(wanted))

    def observe(self, sample: int, plain: Any, noisy: Any) -> None:
        self._moved[sample] = np.maximum(self._moved[sample], self._difference.largest_gaps(plain, noisy))
        self._moved_means[sample] = max(self._moved_means[sample], mean_error(plain, noisy))

    def needs_draw(self, sample: int, draw: int) -> bool:
        if self._is_final or not self._is_over:
            return False
        unexplained = self._unexplained(_MARGIN)
        if unexplained[:sample].any() or not unexplained[sample].any():
            return False
        is_smooth = not self._is_discontinuous and np.isfinite(self._difference.gaps[sample, 0])
        return not (is_smooth and draw >= _FEWEST_DRAWS and self._unexplained(_HOPELESS)[sample].any())

    def _unexplained(self, margin: float) -> Array:
        """The errors that exceed the noise's effect. The means count too, or one sensitive number would excuse all."""
        on_average = self._over[:, 0] & (self._means > margin * self._moved_means)
        by_channel = (self._difference.gaps > margin * self._moved) & ~self._is_drowned[:, None]
        by_channel[:, 0] = self._difference.gaps[:, 0] > margin * self._moved[:, 0]
        return np.asarray(self._over & (by_channel | on_average[:, None]))

    def finding(self) -> Finding:
        errors = self._difference.errors
        if self._is_over and (unexplained := self._unexplained(_MARGIN)).any():
            by_column = np.where(unexplained, errors, 0).max(axis=0)
            column = 0 if by_column[0] else int(by_column.argmax())
            comparison = Comparison(self.name, self._role, float(by_column[column]), self._tolerance)
            return Finding.of(comparison, self._wanted, self._difference.channel(column) if column else None)
        # The samples that agree closely decide. Without any, those that agree in most of their numbers do.
        is_close = errors[:, 0] <= max(ROUGH, self._tolerance)
        clear = np.flatnonzero(is_close if is_close.any() else ~self._is_drowned).tolist()
        error = float(errors[clear or slice(None), 0].max())
        comparison = Comparison(self.name, self._role, error, max(error, self._tolerance))
        finding = Finding.of(comparison, [self._wanted[sample] for sample in clear], None, error > self._tolerance)
        return replace(finding, needs_evidence=self._needs_evidence)
