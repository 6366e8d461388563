"""Reports as text and as JSON."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from bnfold.errors import BnfoldError
from bnfold.text import printable

if TYPE_CHECKING:
    from bnfold.reports import BenchReport, FoldReport, Shapes, VerifyReport

_STYLES: dict[str, dict[str, Any]] = {"bold": {"bold": True}, "dim": {"dim": True}}


def say(text: str, style: str = "", err: bool = False) -> None:
    """Print one line. `style` is "bold", "dim" or a colour, and shows only on a terminal."""
    encoding = (sys.stderr if err else sys.stdout).encoding
    line = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    click.secho(
        line, err=err, **{key: on for word in style.split() for key, on in _STYLES.get(word, {"fg": word}).items()}
    )


def complain(message: str) -> None:
    say(f"bnfold: {' '.join(message.splitlines())}", "red", err=True)


@contextmanager
def progress() -> Iterator[None]:
    """Show the latest step beside a spinner, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    class Spinner(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            status.update(Text(printable(record.getMessage())))

    logger, handler = logging.getLogger("bnfold"), Spinner()
    with Console(file=sys.stderr).status("starting") as status:
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def show_json(report: object, failure: BnfoldError | None) -> None:
    status = {"exit_status": failure.exit_status if failure else 0, "error": failure and str(failure)}
    click.echo(json.dumps(status | (_plain(report) or {}), indent=2, allow_nan=False, default=str))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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
