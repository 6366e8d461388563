"""The lines of `fold` and `inspect`, for one model and as a table for several."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from bnfold.cli.render import checks
from bnfold.cli.render.lines import WIDEST, Line, change, dims, plural, rounded
from bnfold.reports import BatchEntry, BatchReport, FoldReport, Outcome
from bnfold.text import printable

_MOST_LINES = 30


def at_a_glance(report: FoldReport) -> list[Line]:
    """What was gained comes first. The BatchNorms that stay and the notes share the lines that are left."""
    head, tail = [*_gains(report), *_checks(report)], [Line("Wrote", str(report.output))] if report.output else []
    causes, notes = [_stay(group) for group in _by_cause(report.kept)], [line.wrapped() for line in _notes(report)]
    room = _MOST_LINES - len(head) - len(tail)
    stay = _within(room - min(len(notes), room // 2), causes, "cause")
    lines = [*head, *stay, *_within(room - len(stay), notes, "note"), *tail]
    return [line._replace(width=WIDEST) for line in lines]


def in_full(report: FoldReport) -> Iterator[Line]:
    """The summary comes last, where a long list does not push it off the screen."""
    for outcome in report.batchnorms:
        yield Line(outcome.action, f"{outcome.name}: {outcome.detail}", "yellow" if outcome.action == "kept" else "")
    for outcome in report.unmerged:
        yield Line("not merged", f"{outcome.name}: {outcome.detail}", "dim")
    if report.batchnorms or report.unmerged:
        yield Line(None, "")
    yield from _gains(report)
    yield from (line for group in _by_cause(report.kept) for line in _stay(group, with_example=False))
    yield from _notes(report)


def _gains(report: FoldReport) -> Iterator[Line]:
    before, after = report.before, report.after
    converted = sum(outcome.action == "converted" for outcome in report.batchnorms)
    as_conv = f" ({converted} converted by --as-conv)" if converted else ""
    yield Line("BatchNorms", f"{before.batchnorms} -> {after.batchnorms}{as_conv}", "bold")
    yield Line("Nodes", f"{before.nodes} -> {after.nodes}{change(before.nodes, after.nodes)}")
    if before.multiplications and after.multiplications is not None:
        counts = (before.multiplications, after.multiplications)
        sample = ", ".join(dict.fromkeys(dims(shape[1:]) for shape in report.counted_at.values() if shape[1:]))
        text = f"{' -> '.join(map(rounded, counts))} multiplications{change(*counts)}"
        yield Line("Arithmetic", f"{text}{sample and f' for a sample of {sample}'}")
    yield Line(
        "Size", f"{rounded(before.bytes, 'B')} -> {rounded(after.bytes, 'B')}{change(before.bytes, after.bytes)}"
    )
    done = [
        ("merged", report.layers_merged, "parallel layer"),
        ("joined", report.layers_joined, "consecutive layer"),
        ("reordered", report.layers_reordered, "layer"),
        ("removed", report.channels_removed, "dead channel"),
        ("folded", report.constants_folded, "constant"),
        ("tidied away", report.nodes_tidied, "node"),
    ]
    if also := [f"{verb} {plural(number, noun)}" for verb, number, noun in done if number]:
        yield Line("Also", ", ".join(also))


def _checks(report: FoldReport) -> Iterator[Line]:
    verification = report.verification
    if verification is not None:
        yield from checks.verification(verification)
    elif report.output:
        yield Line("Verdict", "not verified", "yellow")
    if report.bench:
        is_above = verification and verification.input_shapes[:1] == (report.bench.input_shapes,)
        yield from checks.bench(report.bench, "the first of those" if is_above else None)


def _notes(report: FoldReport) -> list[Line]:
    return [Line("Note", note, "yellow") for note in report.notes]


def _by_cause(kept: tuple[Outcome, ...]) -> list[list[Outcome]]:
    groups = defaultdict(list)
    for outcome in kept:
        groups[outcome.cause].append(outcome)
    return sorted(groups.values(), key=len, reverse=True)


def _stay(group: list[Outcome], with_example: bool = True) -> list[Line]:
    first = group[0]
    lines = [Line("Kept", f"{plural(len(group), 'BatchNorm')}: {first.cause or 'other causes'}", "yellow")]
    if with_example:
        lines += Line("  such as", f"{first.name}: {first.detail}", "dim").wrapped()
    return [*lines, Line("  advice", first.advice)] if first.advice else lines


def _within(room: int, groups: list[list[Line]], noun: str) -> list[Line]:
    """As many whole groups as fit, and a line for the rest."""
    if sum(map(len, groups)) <= room:
        return [line for group in groups for line in group]
    shown = sum(total < room for total in accumulate(map(len, groups)))
    rest = Line("", f"and {plural(len(groups) - shown, f'more {noun}')}, which --json lists", "dim")
    return [*(line for group in groups[:shown] for line in group), rest]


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
