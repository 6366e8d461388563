"""`bnfold export`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from bnfold.cli.options import FILE, input_options, output_option, rewrite_options, tolerance_option
from bnfold.cli.render.export import exported
from bnfold.cli.reporting import reporting
from bnfold.errors import BadInput
from bnfold.reports import ExportReport


@click.command(short_help="Convert a PyTorch checkpoint to ONNX.")
@click.argument("checkpoint", type=FILE)
@output_option
@click.option(
    "--model",
    metavar="SPEC",
    help="The architecture: file.py:Name, package.module:Name, torchvision:NAME, timm:NAME or transformers:CLASS.",
)
@click.option("--model-arg", "model_args", metavar="KEY=VALUE", multiple=True, help="An argument for it. Repeatable.")
@click.option("--key", metavar="KEY", help="Which weights to take, as in ema or state_dict.model.")
@click.option("--trust", is_flag=True, help="Let the checkpoint run code. TorchScript and .pt2 files need this.")
@input_options
@click.option(
    "--input-type", "input_types", metavar="[NAME:]TYPE", multiple=True, help="Such as lengths:int64. Repeatable."
)
@click.option(
    "--outputs", metavar="NAME[=NEW],...", multiple=True, help="Keep only these outputs, by name or position."
)
@click.option("--metadata", metavar="KEY=VALUE", multiple=True, help="Add this to the file's metadata. Repeatable.")
@tolerance_option
@click.option("--fixed-batch", is_flag=True, help="Keep the input shape's batch size, which is otherwise dynamic.")
@click.option("--one-path", is_flag=True, help="Promise that every input takes the same path through Python's ifs.")
@click.option("--opset", type=int, help="The ONNX opset to write.  [default: 18]")
@click.option(
    "--recalibrate", metavar="DATA", help="Take BatchNorm statistics from a .npy or .npz file, or file.py:function."
)
@click.option("--samples", type=int, metavar="N", help="Recalibrate on the first N samples only.")
@click.option("--batch-size", type=int, metavar="N", help="Rows of DATA to run at once.  [default: 32]")
@click.option("--device", metavar="DEVICE", help="Where to recalibrate, as in cuda.  [default: cpu]")
@click.option("--fold", is_flag=True, help="Fold too, and write only the folded model. The options below need this.")
@rewrite_options(but=("opset", "set_shape"))
@reporting(exported)
def export(checkpoint: Path, output: Path | None, **options: Any) -> ExportReport:
    """Write CHECKPOINT as ONNX, in eval mode with its BatchNorms intact, checked against PyTorch.

    \b
    Examples:
      bnfold export model.pt
      bnfold export resnet-50/ --fold
      bnfold export last.ckpt --model net.py:Net --input-shape 1,3,224,224
      bnfold export best.pth --model timm:resnet50 --key ema --fold
    """
    if not all(map(find_spec, ("torch", "onnxscript", "safetensors", "greenlet"))):
        raise BadInput('export needs PyTorch: install bnfold with its [torch] extra, as in pip install ".[torch]"')
    from bnfold import export

    given = {name: value for name, value in options.items() if value is not None}
    report = export(checkpoint, output or _beside(checkpoint), **given)
    if report.output is None:
        raise SystemExit(0)  # under torchrun, only rank 0 prints a report
    return report


def _beside(checkpoint: Path) -> Path:
    if checkpoint.is_dir():  # not with_suffix, since a folder may be called resnet50.a1_in1k
        return Path(f"{checkpoint if checkpoint.stem.strip('.') else checkpoint.resolve()}.onnx")
    return checkpoint.with_suffix(".onnx")
