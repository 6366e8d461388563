"""Reports as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bnfold.cli.render import checks, fold, table
from bnfold.cli.render.lines import WIDEST, Line
from bnfold.cli.terminal import complain, say

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from bnfold.reports import BatchReport, BenchReport, FoldReport, VerifyReport


def show_fold(report: FoldReport) -> None:
    _show(fold.at_a_glance(report), WIDEST)


def show_inspection(report: FoldReport) -> None:
    _show(fold.in_full(report))


def show_verification(report: VerifyReport) -> None:
    _show(checks.verification(report))


def show_bench(report: BenchReport) -> None:
    _show(checks.bench(report))


def show_batch(report: BatchReport) -> None:
    _show(table.batch(report))
    for entry in report.failed:
        complain(entry.error if str(entry.source) in str(entry.error) else f"{entry.source}: {entry.error}")


def or_batch(show: Callable[[FoldReport], None]) -> Callable[[FoldReport | BatchReport], None]:
    def show_either(report: FoldReport | BatchReport) -> None:
        from bnfold.reports import BatchReport  # not at the top, since `--help` can do without it

        show_batch(report) if isinstance(report, BatchReport) else show(report)

    return show_either


def _show(lines: Iterable[Line], width: int | None = None) -> None:
    for line in lines:
        say(str(line), line.style, width=width)
