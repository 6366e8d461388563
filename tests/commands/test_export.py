"""`bnfold.export` as a whole."""

import copy
from pathlib import Path

import pytest
import torch
from checkpoints import (
    SHAPE,
    Net,
    assert_close,
    assert_computes,
    count_batchnorms,
    run,
    saved,
    sequential,
    trained,
)
from torch import nn

import bnfold
from bnfold import BadInput, CheckFailed, InternalError, limits


def test_argument_is_left_unchanged_and_exported_in_eval_mode():
    net = trained(Net()).double().train()
    before = copy.deepcopy(net.state_dict())
    report = bnfold.export(net, input_shapes=SHAPE)
    assert all(layer.training for layer in net.modules())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert_computes(report.model, net.float().eval())


def test_state_dict_and_module_in_memory():
    net, blank = trained(Net()), Net()
    before = copy.deepcopy(blank.state_dict())
    assert_computes(bnfold.export(net.state_dict(), model=blank, input_shapes=SHAPE).model, net)
    torch.testing.assert_close(blank.state_dict(), before, rtol=0, atol=0)


def test_fold_is_checked_against_pytorch():
    net = trained(Net())
    report = bnfold.export(net, input_shapes=SHAPE, fold=True)
    assert (report.batchnorms, count_batchnorms(report.model)) == (2, 0)
    assert report.verification.equivalent
    assert_computes(report.model, net)


def test_fold_of_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROTOBUF_BYTES", 8000)
    net = trained(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)))
    report = bnfold.export(net, tmp_path / "model.onnx", input_shapes=["1,64"], fold=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert report.fold.after.batchnorms == 0
    assert_computes(report.output, net, (64,))


@pytest.mark.parametrize("fold", [False, True])
def test_metadata(fold):
    report = bnfold.export(sequential(), metadata=["classes=a,b=c", "empty="], fold=fold)
    assert {entry.key: entry.value for entry in report.model.metadata_props} == {"classes": "a,b=c", "empty": ""}
    with pytest.raises(BadInput, match="KEY=VALUE"):
        bnfold.export(sequential(), metadata=["classes"])


def test_options_of_fold_reach_it():
    net = trained(Net())
    report = bnfold.export(net, input_shapes=SHAPE, fold=True, keep="*block*")
    assert count_batchnorms(report.model) == 1
    assert_computes(report.model, net)
    with pytest.raises(CheckFailed) as failure:
        bnfold.export(nn.BatchNorm1d(3), input_shapes=["1,3"], fold=True, require_all=True)
    assert failure.value.report.fold.after.batchnorms == 1


@pytest.mark.parametrize("inputs", [None, torch.rand(2, 3, 8, 8)])
def test_folded_preprocessing_takes_raw_input(inputs):
    net, mean, std = sequential(), [120.0, 110.0, 100.0], [50.0, 60.0, 70.0]
    report = bnfold.export(net, inputs=inputs, fold=True, input_mean=mean, input_std=std, reverse_channels=True)
    pixels = 255 * torch.rand(3, 3, 8, 8)
    normalized = (pixels.flip(1) - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    assert_close(run(report.model, pixels)["output"], net(normalized))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge": False}, "--no-merge applies to --fold"),
        ({"input_mean": 0}, "--input-mean applies to --fold"),
        ({"fold": True, "verify": False}, "no option 'verify'"),
    ],
)
def test_options_of_fold_need_it(options, message):
    with pytest.raises(BadInput, match=message):
        bnfold.export(sequential(), **options)


@pytest.mark.parametrize("name", ["arch.py", "its_layers.py", "width.txt", "link.onnx"])
def test_no_file_that_the_model_reads_is_overwritten(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("arch.py").write_text("from its_layers import Linear as L\nnet = lambda: L(3, int(open('width.txt').read()))")
    Path("its_layers.py").write_text("from torch.nn import Linear")
    Path("width.txt").write_text("2")
    Path("link.onnx").symlink_to("arch.py")
    before = Path(name).read_bytes()
    with pytest.raises(BadInput, match="overwrite"):
        bnfold.export(nn.Linear(3, 2).state_dict(), name, model="arch.py:net", input_shapes=["1,3"])
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize(
    "function", ["checkpoints.weights.gather", "export.exporters.declare_output_shapes", "export.samples.named_tensors"]
)
def test_our_own_faults_are_not_blamed_on_the_checkpoint(tmp_path, monkeypatch, function):
    monkeypatch.setattr(f"bnfold.pytorch.{function}", lambda *_: {}["missing"])
    with pytest.raises(InternalError, match="KeyError"):
        bnfold.export(saved(sequential(), tmp_path))
