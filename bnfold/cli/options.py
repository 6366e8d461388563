"""Options that several commands share, and how a command's result reaches the user."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from bnfold.cli import render
from bnfold.errors import BadInput, BnfoldError, root_cause

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

FILE = click.Path(path_type=Path)
_INTERRUPTED = 130


def _stacked(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def _output_file(text: str) -> Path:
    if str(text).endswith(("/", os.sep)):
        raise ValueError(f"{text} is a folder; name the file to write")
    return Path(text)


output_option = click.option("-o", "--output", type=_output_file, metavar="FILE", help="Where to write the model.")
tolerance_option = click.option(
    "--tolerance", type=float, help="Largest error relative to a tensor's size.  [default: 1e-4 for float32]"
)
custom_ops_option = click.option(
    "--custom-ops", multiple=True, type=FILE, metavar="LIB", help="A library of custom operators for onnxruntime."
)
input_options = _stacked(
    click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        metavar="[NAME:]SHAPE",
        help="Such as 1,3,224,224 or image:1x3x224x224. Repeatable.",
    ),
    click.option("--inputs", type=FILE, metavar="FILE.npz", help="Real inputs by name, in place of random ones."),
    click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Seed of the random inputs."),
)
rewrite_options = _stacked(
    click.option("--no-merge", "merge", flag_value=False, default=True, help="Leave parallel branches apart."),
    click.option("--adjacent-only", is_flag=True, help="Change no surviving tensor, for a model to be quantised."),
    click.option("--keep", multiple=True, metavar="GLOB", help="Leave nodes with such a name alone. Repeatable."),
)


def reporting(show: Callable[[Any], None]) -> Decorator:
    """Make a command of a function that returns a report, or raises a BnfoldError."""

    def decorate(function: Command) -> Command:
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON report, and nothing else, on stdout.")
        @functools.wraps(function)
        def command(as_json: bool, **arguments: Any) -> None:
            failure = None
            try:
                with render.progress(), _stdout_kept_clean():
                    report = function(**arguments)
            except KeyboardInterrupt:
                render.complain("interrupted")
                sys.exit(_INTERRUPTED)
            except Exception as error:
                failure = error if isinstance(error, BnfoldError) else _unexpected(error)
                report = failure.report
            if as_json:
                render.show_json(report, failure)
            elif report is not None:
                show(report)
            if failure:
                render.complain(str(failure))
                sys.exit(failure.exit_status)

        return command

    return decorate


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """What a user's model prints goes to stderr, from Python, from C or from a child process."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _unexpected(error: Exception) -> BnfoldError:
    """Python's own status for a crash is 1, which a pipeline would read as "the models differ"."""
    if isinstance(error, MemoryError):
        return BadInput("out of memory")
    return BadInput(f"cannot process this input ({type(error).__name__}: {root_cause(error)})")
