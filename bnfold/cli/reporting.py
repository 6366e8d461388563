"""How a command ends: with its report as text or JSON, and with an exit status that tells what it did."""

import atexit
import functools
import gc
import json
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import click

from bnfold.cli import terminal
from bnfold.cli.render import fold
from bnfold.cli.render.lines import Line
from bnfold.errors import BadInput, BnfoldError, owns_its_faults
from bnfold.reports import Report
from bnfold.reports.fold import BatchReport

Command = Callable[..., Any]
Renderer = Callable[[Any], Iterable[Line]]

_STOPS = [stop for stop in signal.Signals if stop.name in ("SIGTERM", "SIGHUP")]


class _Interrupted(BnfoldError):
    exit_status = 130


class Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        terminal.fill_closed_streams()
        atexit.register(gc.freeze)  # a last collection over all that was imported would only delay the exit
        for stop in _STOPS:
            if signal.getsignal(stop) != signal.SIG_IGN:  # nohup ignores SIGHUP, and it must stay ignored
                signal.signal(stop, signal.default_int_handler)  # so that temporary files are removed, as on Ctrl-C
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if as_json:
                with suppress(BadInput), terminal.printing():
                    _show_json(None, BadInput(error.format_message()))
            raise


def reporting(render: Renderer) -> Callable[[Command], Command]:
    """Make a command of a function that returns a report or raises a BnfoldError. `render` makes the report text."""

    def decorate(function: Command) -> Command:
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON report, and nothing else, on stdout.")
        @functools.wraps(function)
        def command(as_json: bool, **arguments: Any) -> None:
            @terminal.progress()
            @terminal.stdout_kept_clean()
            def work() -> object:
                return function(**arguments)

            @terminal.printing()
            def tell() -> None:
                if as_json:
                    _show_json(report, failure)
                elif report is not None:
                    show(report, render)

            report, failure = _outcome(work)
            _, lost = _outcome(tell)
            if lost:
                terminal.complain(lost)
            if failure:
                terminal.complain(failure)
                sys.exit(failure.exit_status)
            if lost and "output" not in arguments:  # a written model counts as success even if printing fails
                sys.exit(lost.exit_status)

        return command

    return decorate


def show(report: Any, render: Renderer) -> None:
    """Print a report, or a table if it is about several models."""
    is_batch = isinstance(report, BatchReport)
    for line in (fold.batch if is_batch else render)(report):
        terminal.say(str(line), line.style, width=line.width)
    for entry in report.failed if is_batch else ():
        terminal.complain(entry.error if str(entry.source) in str(entry.error) else f"{entry.source}: {entry.error}")


def _outcome(step: Callable[[], object]) -> tuple[object, BnfoldError | None]:
    """The step's report and its failure. An uncaught exception would exit with 1, which means "the models differ"."""
    try:
        return owns_its_faults(step)(), None
    except BnfoldError as failure:
        return failure.report, failure
    except KeyboardInterrupt:
        return None, _Interrupted("interrupted")


def _show_json(report: object, failure: BnfoldError | None) -> None:
    status = {"exit_status": failure.exit_status if failure else 0, "error": failure and str(failure)}
    click.echo(report.to_json(**status) if isinstance(report, Report) else json.dumps(status, indent=2))
