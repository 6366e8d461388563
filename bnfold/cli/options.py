"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]

FILE = click.Path(path_type=Path)


def _stacked(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def off_switch(name: str, text: str) -> Decorator:
    """`--no-NAME`. Not `flag_value=False, default=True`, which click 8.3 takes to be off by default."""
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
position_option = click.option("--by-position", is_flag=True, help="Pair inputs and outputs by order, not by name.")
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
    off_switch("merge", "Leave parallel branches apart."),
    off_switch("shrink", "Keep every layer's width and place."),
    off_switch("tidy", "Leave unrelated nodes as they are."),
    click.option("--adjacent-only", is_flag=True, help="Change the values of no tensor that survives."),
    click.option("--keep", multiple=True, metavar="GLOB", help="Leave nodes with such a name alone. Repeatable."),
    click.option("--float-only", is_flag=True, help="Also make the folds that would hurt int8 quantization."),
    click.option("--as-conv", is_flag=True, help="Write each BatchNorm that stays as a depthwise 1x1 Conv."),
    click.option("--expand-weights", is_flag=True, help="Store computed weights in full, even if the file grows."),
    click.option("--require-all", is_flag=True, help="Exit with 1 if any BatchNorm stays. Implies --float-only."),
    click.option("--input-mean", metavar="M,M,M", help="Make the model subtract this from each input channel."),
    click.option("--input-std", metavar="S,S,S", help="Make the model then divide each input channel by this."),
    click.option("--reverse-channels", is_flag=True, help="Make the model take BGR for RGB, or RGB for BGR."),
)
opset_option = click.option("--opset", type=int, metavar="N", help="First convert the model to this later opset.")
