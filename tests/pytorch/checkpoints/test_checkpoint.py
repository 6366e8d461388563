"""From a checkpoint and its flags to a module."""

import re
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import NET, SHAPE, Net, assert_computes, saved, sequential, trained
from torch import nn

import bnfold
from bnfold import BadInput

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("whole", [False, True])
def test_other_float_types(tmp_path, dtype, whole):
    net = trained(Net()).to(dtype)
    path = saved(net if whole else net.state_dict(), tmp_path)
    assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE).model, net.float())


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (Net().state_dict(), {"model": None}, "no architecture: add --model"),
        (Net().state_dict(), {"input_shapes": []}, "add --input-shape"),
        (Net().state_dict(), {"input_shapes": ["1,4,8,8"]}, r"does not run on input \[1, 4, 8, 8\].*--input-shape"),
        (Net().state_dict(), {"input_shapes": SHAPE * 2}, "takes 1 input"),
        (Net(7).state_dict(), {}, r"fc.weight is \[7, 4\] where it needs \[5, 4\].*--model-arg"),
        (dict(Net().named_parameters()), {}, "lacks block.bn.running_mean"),
        (Net().state_dict() | {"extra.weight": torch.ones(1)}, {}, "no place for extra.weight"),
        ({"other": torch.ones(1)}, {}, "lacks block.conv.weight.*no place for other"),
        ({"epoch": 1}, {}, "no tensors"),
        (Net().state_dict(), {"model": "resnet18"}, "torchvision:NAME"),
        (Net().state_dict(), {"model": "timm:nothing"}, "timm has no model"),
        (Net().state_dict(), {"model": "torchvision:nothing"}, "list_models"),
        (Net().state_dict(), {"model": "missing.py:Net"}, "no such file"),
        (Net().state_dict(), {"model": f"{NET}x"}, "it defines Block, Net, Around"),
        (Net().state_dict(), {"model_args": ["classes"]}, "KEY=VALUE"),
        (Net().state_dict(), {"model_args": ["width=3"]}, "unexpected keyword argument 'width'"),
        (Net().state_dict(), {"model_args": ["classes={[5]}"]}, "cannot build"),
        (Net().state_dict(), {"opset": 99}, "--opset takes"),
        (Net().state_dict(), {"samples": 9}, "--recalibrate"),
    ],
)
def test_what_is_missing_is_named_and_nothing_is_written(tmp_path, state, options, message):
    path = saved(state, tmp_path)
    with pytest.raises(BadInput, match=message):
        bnfold.export(path, tmp_path / "model.onnx", **{"model": NET, "input_shapes": SHAPE} | options)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("spec", ["project/nets/small.py:build", "project.nets.small:build"])
def test_model_in_a_package_with_relative_imports(tmp_path, monkeypatch, spec):
    monkeypatch.chdir(tmp_path)
    Path("project/nets").mkdir(parents=True)
    Path("project/__init__.py").touch()
    Path("project/nets/__init__.py").write_text("from checkpoints import Net")
    Path("project/nets/small.py").write_text(
        "from . import Net\ndef build(classes, deep, name): return (deep, name) == (False, 'a b') and Net(classes)"
    )
    net = trained(Net(3))
    arguments = ["classes=3", "deep=false", "name = a b"]
    report = bnfold.export(saved(net.state_dict(), tmp_path), model=spec, model_args=arguments, input_shapes=SHAPE)
    assert_computes(report.model, net)


def test_one_argument_needs_no_list():
    net = trained(Net(3))
    assert_computes(bnfold.export(net.state_dict(), model=NET, model_args="classes=3", input_shapes=SHAPE).model, net)


def two(make):
    return {"model": make(), "ema": make()}


@pytest.mark.parametrize(
    ("content", "options", "flags"),
    [
        (two(lambda: nn.Linear(2, 2)), {}, {"--key", "--input-shape"}),
        (two(sequential), {}, {"--key"}),
        (two(Net), {}, {"--model", "--trust", "--key", "--input-shape"}),
        (two(Net().state_dict), {}, {"--model", "--key", "--input-shape"}),
        (two(Net().state_dict), {"model": NET}, {"--key", "--input-shape"}),
        (two(Net().state_dict), {"key": "ema", "input_shapes": SHAPE}, {"--model"}),
        (Net().state_dict(), {"model": "torch.nn:Linear"}, {"--model-arg", "--input-shape"}),
    ],
)
def test_one_message_names_every_missing_flag(tmp_path, content, options, flags):
    with pytest.raises(BadInput) as failure:
        bnfold.export(saved(content, tmp_path), **options)
    assert set(re.findall(r"--[a-z-]+", str(failure.value))) == flags


@pytest.mark.parametrize("name", ["Late", "Zoo.small", "inner.Net"])
def test_lazy_and_dotted_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("lazy").mkdir()
    Path("lazy/inner.py").write_text("from checkpoints import Net")
    Path("lazy/__init__.py").write_text(
        "import checkpoints\nclass Zoo: small = checkpoints.Net\n"
        "def __getattr__(name): return checkpoints.Net if name == 'Late' else getattr(Zoo, name)"
    )
    monkeypatch.delitem(sys.modules, "lazy", raising=False)
    net = trained(Net())
    assert_computes(bnfold.export(net.state_dict(), model=f"lazy:{name}", input_shapes=SHAPE).model, net)
    with pytest.raises(BadInput, match="nearest names are Zoo"):
        bnfold.export(net.state_dict(), model="lazy:Zo", input_shapes=SHAPE)
