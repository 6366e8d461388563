"""The summary of several models, one in each row."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bnfold.cli.render.lines import Line, plural, rounded
from bnfold.text import printable

if TYPE_CHECKING:
    from bnfold.reports import BatchEntry, BatchReport, FoldReport


def batch(report: BatchReport) -> Iterator[Line]:
    rows = [_cells(entry) for entry in report.models]
    titles = ["Model", "BatchNorms", "Nodes", "Multiplications", "Size", "Speed-up", "Notes", "Result"]
    widths = {title: max(len(row.get(title, "")) for row in rows) for title in titles}

    def aligned(row: dict[str, str]) -> str:
        return "  ".join(row.get(title, "").ljust(max(width, len(title))) for title, width in widths.items() if width)

    yield Line(None, aligned({title: title for title in titles}).rstrip(), "bold")
    for entry, row in zip(report.models, rows, strict=True):
        yield Line(None, aligned(row).rstrip(), "red" if entry.exit_status else "")
    yield Line(None, "")
    if written := [entry.report.output for entry in report.models if entry.report and entry.report.output]:
        folders = dict.fromkeys(f"{path.parent}{os.sep}" for path in written)
        yield Line("Wrote", f"{plural(len(written), 'model')} in {', '.join(folders)}")
    if report.skipped:
        yield Line("Skipped", f"{plural(len(report.skipped), 'result')} of an earlier run, such as {report.skipped[0]}")
    if any(entry.report and (entry.report.kept or entry.report.notes) for entry in report.models):
        yield Line("More", "--json has the notes, and why each BatchNorm stays; so has `bnfold inspect MODEL`", "dim")


def _cells(entry: BatchEntry) -> dict[str, str]:
    cells = {"Model": printable(str(entry.source))} | (_figures(entry.report) if entry.report else {})
    return cells | {"Result": f"failed with status {entry.exit_status}"} if entry.exit_status else cells


def _figures(report: FoldReport) -> dict[str, str]:
    before, after = report.before, report.after
    cells = {
        "BatchNorms": f"{before.batchnorms} -> {after.batchnorms}",
        "Nodes": f"{before.nodes} -> {after.nodes}",
        "Size": f"{rounded(before.bytes, 'B')} -> {rounded(after.bytes, 'B')}",
        "Notes": str(len(report.notes) or ""),
    }
    if before.multiplications and after.multiplications is not None:
        cells["Multiplications"] = f"{rounded(before.multiplications)} -> {rounded(after.multiplications)}"
    if report.bench:
        cells["Speed-up"] = f"{report.bench.optimiser_on.speedup:.2f}x"
    if report.output:
        cells["Result"] = "not verified" if report.verification is None else report.verification.verdict
    return cells
