"""From the log of a model's rewrites to its report."""

from collections.abc import Sequence

from bnfold.reports import Census, FoldReport
from bnfold.rewrite.driver import Log


def summarise(log: Log, nodes: tuple[int, int], sizes: tuple[int, int], notes: Sequence[str]) -> FoldReport:
    """`nodes` and `sizes` are those of the original and of the result."""
    batchnorms = (len(log.batchnorms), sum(outcome.action == "kept" for outcome in log.batchnorms))
    before, after = map(Census, batchnorms, nodes, sizes)
    return FoldReport(before, after, log.batchnorms, notes=tuple(notes), **log.counts)
