"""Reports as text."""

from __future__ import annotations

from bnfold.cli.terminal import complain
from bnfold.cli.terminal import say as say
from bnfold.reports import BatchReport, BenchReport, FoldReport, Shapes, VerifyReport


def show_folds(report: FoldReport | BatchReport, in_full: bool = False) -> None:
    if isinstance(report, FoldReport):
        show_fold(report, in_full)
        return
    for entry in report.models:
        complain(entry.error) if entry.error else say(str(entry.source))


def show_fold(report: FoldReport, every_batchnorm: bool = False) -> None:
    before, after = report.before, report.after
    for outcome in report.batchnorms if every_batchnorm else report.kept:
        say(f"{outcome.action:<7}{outcome.name}: {outcome.detail}", "yellow" if outcome.action == "kept" else "")
    say(f"BatchNorms  {before.batchnorms} -> {after.batchnorms}", "bold")
    say(f"Nodes       {before.nodes} -> {after.nodes}")
    say(f"Size        {_size(before.bytes)} -> {_size(after.bytes)}")
    counts = {
        "layers merged": report.layers_merged,
        "constants folded": report.constants_folded,
        "layout nodes removed": report.nodes_tidied,
    }
    if any(counts.values()):
        say(f"Also        {', '.join(f'{what}: {number}' for what, number in counts.items() if number)}")
    for note in report.notes:
        say(f"Note        {note}", "yellow")
    if report.verification is not None:
        show_verification(report.verification)
    elif report.output:
        say("Verdict     not verified", "yellow")
    if report.bench:
        show_bench(report.bench)
    if report.output:
        say(f"Wrote       {report.output}")


def show_verification(report: VerifyReport) -> None:
    say(f"Verdict     {report.verdict}", "bold green" if report else "bold red")
    if shown := report.first_mismatch or report.worst:
        say(f"Error       {shown.error:.1e} (tolerance {shown.tolerance:.1e}) at '{shown.tensor}'")
        tensors = f"{report.tensors_compared} {'tensor' if report.tensors_compared == 1 else 'tensors'}"
        say(f"Compared    {tensors}, on {'; '.join(map(_shapes, report.input_shapes))}")
    if report and report.reason:
        say(f"Note        {report.reason}", "yellow")


def show_bench(report: BenchReport) -> None:
    say(f"Timed       {_shapes(report.input_shapes)} with {report.provider}, threads: {report.threads}")
    say(f"Optimiser   {'before (median, p95)':<24}{'after (median, p95)':<24}speed-up (95% interval)", "dim")
    for state, timing in (("on", report.optimiser_on), ("off", report.optimiser_off)):
        before, after = (f"{each.median_ms:.4g}, {each.p95_ms:.4g} ms" for each in (timing.before, timing.after))
        low, high = timing.interval
        line = f"  {state:<10}{before:<24}{after:<24}{timing.speedup:.2f}x ({low:.2f} to {high:.2f}), {timing.verdict}"
        say(line, {"faster": "green", "slower": "red"}.get(timing.verdict, ""))


def _shapes(shapes: Shapes) -> str:
    return ", ".join(f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes.items()) or "no inputs"


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"
