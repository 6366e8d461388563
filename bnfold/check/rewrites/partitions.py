"""Comparing a rewritten model with the original at its boundaries, a stretch of them at a time."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bnfold.check.baseline import Baseline
from bnfold.check.compare import Experiment, compare
from bnfold.check.compare.difference import as_array
from bnfold.check.compare.findings import Finding
from bnfold.check.runtime import Feeds, Tensors
from bnfold.check.runtime.pieces import Piece, Program
from bnfold.check.runtime.steps import Steps
from bnfold.check.traits import Traits
from bnfold.reports.verify import Role

_STRETCH_NUMBERS = 2**24  # in the tensors that a stretch reads and writes, over all samples


@dataclass
class Stretches:
    findings: list[Finding] = field(default_factory=list)
    overflows: list[str] = field(default_factory=list)
    outputs: list[Tensors] = field(default_factory=list)  # the original's, on each sample


def compare_in_stretches(
    baseline: Baseline,
    other: Program,
    samples: Sequence[Feeds],
    shared: Collection[str],
    boundaries: Collection[str],
    watched: Collection[str],
) -> Stretches:
    """The other model reads the original's numbers for all `shared` tensors, so each rewrite answers for itself alone.

    Its own tensors that are `watched` must not overflow.
    """
    traits, found = baseline.traits, Stretches()

    def is_array(name: str) -> bool:
        return traits[name].is_array

    def cost(piece: Piece) -> int:
        return sum(_numbers(traits[name], sample) for name in (*piece.inputs, *piece.outputs) for sample in samples)

    def compare_stretch(step: int, names: list[str]) -> None:
        wanted = own.run(step, samples)
        rescaled = [name for name in others.pieces[step].computed if name in watched and name not in shared]
        got = others.run(step, wanted, rescaled)
        roles: dict[str, Role] = dict.fromkeys(names, "boundary")
        experiment = Experiment(baseline.program.piece(names, set(filter(is_array, wanted[0]))), wanted, wanted)
        found.findings += compare(roles, wanted, got, baseline.tolerances, experiment)
        for old, new in zip(wanted, got, strict=True):
            if (infinite := [name for name in rescaled if np.isinf(new[name]).any()]) and not _has_infinity(old):
                found.overflows += infinite

    given = {name for name in shared if is_array(name) and not traits[name].is_constant}
    ordered = [name for name in traits if name in boundaries]
    costs = map(cost, Steps(other, [[name] for name in ordered], is_array, given).pieces)
    stretches = list(_grouped(dict(zip(ordered, costs, strict=True))))
    others = Steps(other, stretches, is_array, given)
    reads = [[name for name in piece.inputs if name in given] for piece in others.pieces]
    own = Steps(baseline.program, [*map(list.__add__, stretches, reads), baseline.outputs], is_array)
    for step, names in enumerate(stretches):
        compare_stretch(step, names)
    found.outputs = own.run(len(stretches), samples)
    return found


def _grouped(costs: dict[str, int]) -> Iterator[list[str]]:
    stretch, total = [], 0
    for name, cost in costs.items():
        stretch.append(name)
        if (total := total + cost) >= _STRETCH_NUMBERS:
            yield stretch
            stretch, total = [], 0
    yield stretch


def _numbers(traits: Traits, sample: Feeds) -> int:
    """About how many a tensor holds. Where sizes are open, they are taken to be those of the largest input."""
    shape, largest = traits.shape, max(sample.values(), key=np.size, default=np.empty(1))
    is_open = shape is None or not all(isinstance(dim, int) for dim in shape[1:])
    known = math.prod(dim for dim in shape or () if isinstance(dim, int))
    return known * int(largest.size if is_open else max(largest.shape[:1], default=1))


def _has_infinity(tensors: Tensors) -> bool:
    return any(array.dtype.kind == "f" and np.isinf(array).any() for array in map(as_array, tensors.values()))
