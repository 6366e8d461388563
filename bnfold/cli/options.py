"""Options that several commands share."""

import functools
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bnfold.rewrite.options import OPTIONS, flag_of

Decorator = Callable[[Any], Any]

FILE = click.Path(path_type=Path)


def _stacked(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def off_switch(name: str, text: str) -> Decorator:
    """`--no-NAME`. It uses a callback, because click 8.3 turns `flag_value=False, default=True` off by default."""
    return click.option(f"--no-{name}", name, is_flag=True, callback=lambda _context, _option, off: not off, help=text)


def _output_file(_context: click.Context, _option: click.Parameter, text: str | None) -> Path | None:
    if text and text.endswith(("/", os.sep)):
        raise click.BadParameter(f"{text} is a folder; name the file to write")
    return None if text is None else Path(text)


def _one_or_more(_context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]) -> object:
    return paths[0] if len(paths) == 1 else paths


models_argument = click.argument("model", nargs=-1, required=True, type=FILE, callback=_one_or_more)
output_option = click.option("-o", "--output", callback=_output_file, metavar="FILE", help="Where to write the model.")
tolerance_option = click.option(
    "--tolerance", type=float, help="Largest error relative to a tensor's size.  [default: 1e-4 for float32]"
)
min_speedup_option = click.option(
    "--min-speedup", type=float, metavar="X", help="Exit with 1 below this speed-up, or 3 if in doubt."
)
position_option = click.option("--by-position", is_flag=True, help="Pair inputs and outputs by order, not by name.")
custom_ops_option = click.option(
    "--custom-ops", multiple=True, type=FILE, metavar="LIB", help="A library of custom operators for onnxruntime."
)
input_shape_option = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="[NAME:]SHAPE",
    help="Such as 1,3,224,224 or image:1x3x224x224. Repeatable.",
)
input_options = _stacked(
    input_shape_option,
    click.option("--inputs", type=FILE, metavar="FILE.npz", help="Real inputs by name, in place of random ones."),
    click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Seed of the random inputs."),
)


def rewrite_options(but: tuple[str, ...] = ()) -> Decorator:
    """A flag for each field of `Options`."""
    return _stacked(*(rewrite_option(name) for name in OPTIONS if name not in but))


class _SkipOption(click.Option):
    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        from bnfold.rewrite.pipeline import pass_names  # only now, as the passes import onnx

        names = textwrap.fill(", ".join(pass_names()), 48, break_on_hyphens=False)
        return f"{self.opts[0]} {self.metavar}", f"{self.help} The passes:\n\n\b\n{names}"  # click keeps these lines


def rewrite_option(name: str) -> Decorator:
    default, settings = OPTIONS[name].default, OPTIONS[name].metadata
    if default is True:
        return off_switch(name, settings["help"])
    kind = _SkipOption if name == "skip" else click.Option
    is_flag = default is False or None  # given False, click makes the value optional and takes -1 for a flag
    return click.option(flag_of(name), cls=kind, is_flag=is_flag, multiple=default == (), **settings)
