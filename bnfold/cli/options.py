"""Options that several commands share, and how a command's result reaches the user."""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from bnfold.cli import render
from bnfold.errors import BnfoldError, InternalError, owns_its_faults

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
    click.option("--no-shrink", "shrink", flag_value=False, default=True, help="Keep every layer's width and place."),
    click.option("--no-tidy", "tidy", flag_value=False, default=True, help="Leave unrelated nodes as they are."),
    click.option("--adjacent-only", is_flag=True, help="Change the values of no tensor that survives."),
    click.option("--keep", multiple=True, metavar="GLOB", help="Leave nodes with such a name alone. Repeatable."),
    click.option("--float-only", is_flag=True, help="Also make the folds that would hurt int8 quantisation."),
    click.option("--as-conv", is_flag=True, help="Write each BatchNorm that stays as a depthwise 1x1 Conv."),
    click.option("--require-all", is_flag=True, help="Exit with 1 if any BatchNorm stays. Implies --float-only."),
    click.option("--input-mean", metavar="M,M,M", help="Make the model subtract this from each input channel."),
    click.option("--input-std", metavar="S,S,S", help="Make the model then divide each input channel by this."),
    click.option("--reverse-channels", is_flag=True, help="Make the model take BGR for RGB, or RGB for BGR."),
)
opset_option = click.option("--opset", type=int, metavar="N", help="First convert the model to this later opset.")


def reporting(show: Callable[[Any], None]) -> Decorator:
    """Make a command of a function that returns a report, or raises a BnfoldError."""

    def decorate(function: Command) -> Command:
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON report, and nothing else, on stdout.")
        @functools.wraps(function)
        def command(as_json: bool, **arguments: Any) -> None:
            failure = None
            try:
                with render.progress(), _stdout_kept_clean():
                    report = owns_its_faults(function)(**arguments)
            except KeyboardInterrupt:
                render.complain("interrupted")
                sys.exit(_INTERRUPTED)
            except BnfoldError as error:
                failure, report = error, error.report
            if as_json:
                render.show_json(report, failure)
            elif report is not None:
                show(report)
            if isinstance(failure, InternalError):
                traceback.print_exception(failure.__cause__)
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
