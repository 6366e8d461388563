"""The lines of `fold` and `inspect`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from bnfold.cli.render import checks
from bnfold.cli.render.lines import WIDEST, Line, change, dims, plural, rounded

if TYPE_CHECKING:
    from bnfold.reports import FoldReport, Outcome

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
