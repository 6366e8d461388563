"""From the log of a model's rewrites to its report."""

from collections.abc import Sequence
from dataclasses import replace

from bnfold.reports import Census, FoldReport
from bnfold.rewrite.optimize import Log


def summarize(log: Log, nodes: tuple[int, int], sizes: tuple[int, int], notes: Sequence[str]) -> FoldReport:
    """`nodes` and `sizes` are those of the original and of the result."""
    batchnorms = (len(log.batchnorms), sum(outcome.action == "kept" for outcome in log.batchnorms))
    before, after = map(Census, batchnorms, nodes, sizes, *zip(log.before, log.after, strict=True))
    report = FoldReport(before, after, log.batchnorms, unmerged=log.unmerged, counted_at=log.counted_at)
    return replace(report, notes=tuple(notes), **log.counts)  # type: ignore[arg-type]
