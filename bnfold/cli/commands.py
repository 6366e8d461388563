"""The `bnfold` program, and its commands for ONNX files."""

from pathlib import Path
from typing import Any

import click

import bnfold
from bnfold.cli import options
from bnfold.cli.export import export
from bnfold.cli.options import FILE
from bnfold.cli.render import checks
from bnfold.cli.render.fold import at_a_glance, in_full
from bnfold.cli.render.quantize import quantized
from bnfold.cli.reporting import Program, reporting
from bnfold.reports import BatchReport, BenchReport, FoldReport, QuantizeReport, VerifyReport
from bnfold.version import __version__


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Fold BatchNorm, take out needless arithmetic and quantize ONNX models, verified with onnxruntime.

    \b
    Example:
      bnfold export model.pt
      bnfold fold model.onnx
      bnfold quantize model.onnx --data samples.npy
      bnfold bench model.onnx model.int8.onnx

    Exit status: 0 done, 1 the models differ or a gate failed, 2 bad usage or input, 3 could not verify,
    4 a fault in bnfold.
    """


main.add_command(export)


@main.command()
@options.models_argument
@click.option("-o", "--output", metavar="FILE|FOLDER/", help="Where to write.  [default: MODEL.folded.onnx]")
@options.off_switch("verify", "Write the result without checking it.")
@options.rewrite_options()
@click.option("--bench", is_flag=True, help="Also compare latency before and after.")
@options.min_speedup_option
@options.tolerance_option
@options.input_options
@options.custom_ops_option
@reporting(at_a_glance)
def fold(model: Path | tuple[Path, ...], output: str | None, **settings: Any) -> FoldReport | BatchReport:
    """Fold, verify, and only then write MODEL.folded.onnx. Takes several models too, or a folder of them.

    \b
    Examples:
      bnfold fold model.onnx -o deploy/model.onnx --require-all
      bnfold fold models/ -o folded/
    """
    from bnfold.commands.batch import folded_name

    return bnfold.fold(model, folded_name if output is None else output, **settings)


@main.command()
@options.models_argument
@options.rewrite_options()
@reporting(in_full)
def inspect(model: Path | tuple[Path, ...], **settings: Any) -> FoldReport | BatchReport:
    """Say what fold would do with each BatchNorm, and write nothing. Takes several models too.

    \b
    Example:
      bnfold inspect model.onnx --float-only
    """
    return bnfold.inspect(model, **settings)


@main.command()
@click.argument("model", type=FILE)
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
@options.min_speedup_option
@options.custom_ops_option
@reporting(quantized)
def quantize(model: Path, output: Path | None, **settings: Any) -> QuantizeReport:
    """Fold, quantize to int8, check on samples that are held out, and only then write MODEL.int8.onnx.

    \b
    Examples:
      bnfold quantize model.onnx --data samples.npy
      bnfold quantize model.onnx --data photos/ --image-mean 0 --image-std 255
    """
    return bnfold.quantize(model, output or model.parent / f"{model.stem}.int8.onnx", **settings)


@main.command()
@click.argument("original", type=FILE)
@click.argument("other", type=FILE)
@options.tolerance_option
@click.option("--min-snr", type=float, metavar="DB", help="Judge a lossy model by each output's SNR instead.")
@options.input_options
@options.position_option
@options.custom_ops_option
@reporting(checks.verification)
def verify(original: Path, other: Path, **settings: Any) -> VerifyReport:
    """Say whether two models compute the same.

    \b
    Example:
      bnfold verify model.onnx model.folded.onnx --inputs samples.npz
    """
    report = bnfold.verify(original, other, **settings)
    report.require()
    return report


@main.command()
@click.argument("original", type=FILE)
@click.argument("other", type=FILE)
@click.option("--threads", type=int, default=1, show_default=True, help="Threads for each model.")
@click.option("--provider", default="cpu", show_default=True, help="An onnxruntime execution provider, such as cuda.")
@click.option(
    "--provider-option", "provider_options", multiple=True, metavar="KEY=VALUE", help="An option of it. Repeatable."
)
@click.option("--plugin", metavar="PACKAGE|LIB", help="Where the provider comes from, if it is a plugin.")
@options.position_option
@options.min_speedup_option
@click.option("--plot", type=FILE, metavar="FILE", help="Draw both latency distributions (.png, .svg or .pdf).")
@options.input_options
@options.custom_ops_option
@reporting(checks.bench)
def bench(original: Path, other: Path, **settings: Any) -> BenchReport:
    """Compare the latency of two models.

    \b
    Example:
      bnfold bench model.onnx model.folded.onnx --min-speedup 1.0 --plot latency.png
    """
    return bnfold.bench(original, other, **settings)
