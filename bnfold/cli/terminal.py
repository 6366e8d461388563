"""Writing to a terminal, a pipe or a file, any of which may be closed or full."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from traceback import format_exception
from typing import Any, TextIO

import click

from bnfold.errors import BadInput, InternalError
from bnfold.text import printable

_STYLES: dict[str, dict[str, Any]] = {"bold": {"bold": True}, "dim": {"dim": True}}


def say(text: str, style: str = "", err: bool = False, width: int | None = None) -> None:
    """Print one line. `style` has the words "bold", "dim" or a color, and shows only on a terminal."""
    encoding = (sys.stderr if err else sys.stdout).encoding
    line = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    if width and len(line) > width:  # cut out the middle, which says the least
        line = f"{line[: width // 2]}...{line[width // 2 + 3 - width :]}"
    click.secho(
        line, err=err, **{key: on for word in style.split() for key, on in _STYLES.get(word, {"fg": word}).items()}
    )


def complain(problem: object) -> None:
    """Print one line on stderr, after the traceback if the fault is bnfold's own."""
    trace = format_exception(problem.__cause__ or problem) if isinstance(problem, InternalError) else []
    try:
        for line in "".join(trace).splitlines():
            say(line, err=True)
        say(f"bnfold: {' '.join(str(problem).splitlines())}", "red", err=True)
    except OSError:
        _give_up_on(sys.stderr)


@contextmanager
def printing() -> Iterator[None]:
    """Failing to print is an error, unless the reader has merely had enough, as `head` does."""
    try:
        yield
    except OSError as error:
        _give_up_on(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise BadInput(f"cannot print the report: {error.strerror}") from None


def _give_up_on(stream: TextIO) -> None:
    """Send a stream to the null device. Python flushes it again at exit, and a failure would change the status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def fill_closed_streams() -> None:
    """Open the null device for each closed stream, or the next file opened would take its descriptor and output."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send to stderr whatever the user's model prints, from Python, from C or from a child process."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def progress() -> Iterator[None]:
    """On a terminal, show the latest log message, with a progress bar if its record has `done` and `total`.

    Later messages appear as steps of that one, until a record has another `total`. One of None takes the bar away.
    """
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    step = TextColumn("{task.fields[model]}{task.description}", markup=False)
    display = Progress(SpinnerColumn(), step, console=Console(file=sys.stderr), transient=True)
    task = display.add_task("starting", total=None, model="")

    class Steps(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = printable(record.getMessage())
            if total := getattr(record, "total", None):
                display.columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), step)
                display.update(task, completed=vars(record)["done"], total=total, model=message, description="")
            elif hasattr(record, "total"):
                display.columns = (SpinnerColumn(), step)
                display.update(task, model="", description=message)
            else:
                display.update(task, description=f": {message}" if display.tasks[0].fields["model"] else message)

    logger, handler = logging.getLogger("bnfold"), Steps()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    display.start()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):  # the terminal has hung up
            display.stop()
