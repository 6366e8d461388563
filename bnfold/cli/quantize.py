"""The `quantize` command."""

from pathlib import Path
from typing import Any

import click

import bnfold
from bnfold.cli import options
from bnfold.cli.render.quantize import at_a_glance
from bnfold.cli.reporting import reporting
from bnfold.reports import QuantizeReport


@click.command()
@click.argument("model", type=options.FILE)
@click.option(
    "--data", required=True, metavar="DATA", help="An .npy or .npz file, a folder of images, or file.py:function."
)
@options.output_option
@click.option("--samples", type=int, metavar="N", help="Take only so many samples.")
@click.option("--image-mean", metavar="M,M,M", help="Subtract this from pixels, which run from 0 to 255.")
@click.option("--image-std", metavar="S,S,S", help="Then divide them by this.")
@click.option(
    "--image-order", type=click.Choice(["rgb", "bgr"], case_sensitive=False), help="The model's.  [default: rgb]"
)
@options.input_shape_option
@options.rewrite_option("set_shape")
@click.option(
    "--min-snr", type=float, default=15, show_default=True, metavar="DB", help="The least SNR of each output."
)
@click.option("--keep", multiple=True, metavar="GLOB", help="Leave nodes with such a name in float. Repeatable.")
@click.option("--min-speedup", type=float, metavar="X", help="Exit with 1 below this speed-up, or 3 if in doubt.")
@options.custom_ops_option
@reporting(at_a_glance)
def quantize(model: Path, output: Path | None, **settings: Any) -> QuantizeReport:
    """Fold, quantize to int8, check on samples that are held out, and only then write MODEL.int8.onnx.

    \b
    Examples:
      bnfold quantize model.onnx --data samples.npy
      bnfold quantize model.onnx --data photos/ --image-mean 0 --image-std 255
    """
    return bnfold.quantize(model, output or model.parent / f"{model.stem}.int8.onnx", **settings)
