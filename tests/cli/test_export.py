"""`bnfold export` on the command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from checkpoints import NET, Net, assert_computes, count_batchnorms, saved, sequential, trained
from click.testing import CliRunner

import bnfold
from bnfold.cli import main


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(*arguments):
    return CliRunner().invoke(main, ["export", *arguments], catch_exceptions=False)


def files():
    return sorted(path.name for path in Path().iterdir())


def test_bare_command_in_a_fresh_process_prints_only_its_report(tmp_path_factory, monkeypatch):
    """Nor does it import a library that the checkpoint does not need."""
    traps = tmp_path_factory.mktemp("traps")
    for library in ("timm", "transformers", "ultralytics"):
        (traps / f"{library}.py").write_text(f"raise SystemExit('{library} is imported')")
    monkeypatch.setenv("PYTHONPATH", str(traps), prepend=os.pathsep)
    saved(net := sequential(), ".")
    result = subprocess.run([sys.executable, "-m", "bnfold", "export", "model.pt"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "input[batch, 3, 8, 8] -> output[batch, 5]" in result.stdout
    assert files() == ["model.onnx", "model.pt"]
    assert_computes("model.onnx", net)


def test_every_step_at_once_with_a_json_report():
    net, data = trained(Net(3)), torch.rand(20, 3, 8, 8)
    saved({"model": Net(3).state_dict(), "ema": net.state_dict()}, ".")
    np.save("train.npy", data.numpy())
    options = "--model-arg classes=3 --key ema --input-shape 1x3x8x8 --opset 13 --recalibrate train.npy --samples 12"
    result = export("model.pt", "--model", NET, *options.split(), "--fold", "--json", "-o", "out.onnx")
    report = json.loads(result.stdout)
    assert (report["key"], report["opset"], report["output"]) == ("ema", 13, "out.onnx")
    assert (report["recalibration"]["samples"], report["fold"]["after"]["batchnorms"]) == (12, 0)
    assert report["verification"]["verdict"] == "equivalent"
    assert files() == ["model.pt", "out.onnx", "train.npy"]
    assert count_batchnorms(onnx.load("out.onnx")) == 0
    assert_computes("out.onnx", bnfold.recalibrate(net, data[:12]).model)


def test_recalibration_from_a_function_is_reported():
    saved(sequential(), ".")
    Path("data.py").write_text("import torch\ndef batches(): yield from torch.rand(3, 4, 3, 8, 8)")
    result = export("model.pt", "--recalibrate", "data.py:batches", "--fold")
    assert "BatchNorms: 1, samples: 12" in result.stdout
    assert "1: mean moved by" in result.stdout


@pytest.mark.parametrize(
    ("argument", "output"), [("hub/net.v1", "hub/net.v1.onnx"), ("hub/net.v1/", "hub/net.v1.onnx")]
)
def test_output_of_a_folder_lies_beside_it(argument, output):
    Path(argument).mkdir(parents=True)
    saved(net := sequential(), argument, "pytorch_model.bin")
    assert export(argument).exit_code == 0
    assert_computes(output, net)


@pytest.mark.parametrize("arguments", [["model.onnx"], ["model.onnx", "-o", "./link.onnx"]])
def test_checkpoint_is_never_overwritten(arguments):
    before = saved(sequential(), ".", "model.onnx").read_bytes()
    Path("link.onnx").symlink_to("model.onnx")
    result = export(*arguments)
    assert result.exit_code == 2
    assert "would overwrite" in result.stderr
    assert Path("model.onnx").read_bytes() == before


def test_export_that_differs_from_pytorch_exits_with_1_and_shows_the_error():
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x) + int(torch.onnx.is_in_onnx_export())"
    )
    saved(torch.nn.Linear(2, 2).state_dict(), ".")
    options = "--model net.py:Net --model-arg in_features=2 --model-arg out_features=2 --input-shape 1,2 --opset 17"
    result = export("model.pt", *options.split())
    assert result.exit_code == 1
    assert "tolerance 1.0e-04" in result.stdout
    assert "model.onnx" not in files()


def test_without_torch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = export("model.pt")
    assert result.exit_code == 2
    assert "[torch]" in result.stderr
