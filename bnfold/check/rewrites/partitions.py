"""Comparing a rewritten model with the original at its cut tensors, one partition of the graph at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from bnfold.check.baseline import Baseline
from bnfold.check.compare.comparison import Experiment, compare
from bnfold.check.compare.difference import as_array
from bnfold.check.compare.findings import Finding
from bnfold.check.runtime import Feeds, Tensors
from bnfold.check.subgraphs import Partitions, Program
from bnfold.reports.verify import Role

_PARTITION_NUMBERS = 2**23  # in the tensors that a partition reads and writes, over all samples


@dataclass
class InnerResults:
    findings: list[Finding] = field(default_factory=list)
    overflows: list[str] = field(default_factory=list)
    outputs: list[Tensors] = field(default_factory=list)  # the original's, on each sample


def compare_in_partitions(
    baseline: Baseline,
    other: Program,
    samples: list[Feeds],
    shared: Collection[str],
    cut_tensors: Collection[str],
    watched: Collection[str],
) -> InnerResults:
    """The other model reads the original's numbers for all `shared` tensors, so no rewrite inherits another's error.

    The tensors in `watched` are the other model's own, and must not overflow.
    """
    properties, results = baseline.properties, InnerResults()
    given = {name for name in shared if properties[name].is_array and not properties[name].is_constant}
    given -= {name for name, source in baseline.program.activations.items() if source in given} - {*cut_tensors}
    ordered = [name for name in properties if name in cut_tensors]
    singles = Partitions(other, [[name] for name in ordered], properties, given).subgraphs
    count = cache(lambda name: properties[name].numbers_in(samples))
    groups = _grouped(ordered, [sum(count(name) for name in (*each.inputs, *each.outputs)) for each in singles])
    theirs = Partitions(other, groups, properties, given)
    needs = [[name for name in subgraph.inputs if name in given] for subgraph in theirs.subgraphs]
    targets = [names + needed for names, needed in zip(groups, needs, strict=True)]
    ours = Partitions(baseline.program, [*targets, baseline.outputs], properties, known=baseline.known())
    # The noise experiment must cover the same nodes as the other model does, wherever the run ahead has stopped.
    private = ours.known - given

    for index, names in enumerate(groups):
        wanted = ours.run(index, samples)
        rescaled = [name for name in theirs.subgraphs[index].computed if name in watched and name not in shared]
        got = theirs.run(index, wanted, rescaled)
        roles: dict[str, Role] = dict.fromkeys(names, "boundary")
        subgraph = baseline.program.subgraph(names, {n for n in wanted[0].keys() - private if properties[n].is_array})
        results.findings += compare(roles, wanted, got, baseline.tolerances, Experiment(subgraph, wanted, wanted))
        results.overflows += _overflows(rescaled, wanted, got)
        del wanted, got  # before the next partition's tensors are computed
    results.outputs = ours.run(len(groups), samples)
    return results


def _grouped(names: list[str], sizes: list[int]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    total = 0
    for name, size in zip(names, sizes, strict=True):
        groups[-1].append(name)
        total += size
        if total >= _PARTITION_NUMBERS:
            groups.append([])
            total = 0
    return groups


def _overflows(names: list[str], wanted: list[Tensors], got: list[Tensors]) -> Iterator[str]:
    for old, new in zip(wanted, got, strict=True):
        infinite = [name for name in names if np.isinf(new[name]).any()]
        if infinite and not _has_infinity(old):
            yield from infinite


def _has_infinity(tensors: Tensors) -> bool:
    return any(array.dtype.kind == "f" and np.isinf(array).any() for array in map(as_array, tensors.values()))
