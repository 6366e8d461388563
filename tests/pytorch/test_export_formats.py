"""Checkpoints as people save them. Each is compared with PyTorch at two batch sizes."""

import argparse
import collections
import copy
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from checkpoints import NET, SHAPE, Net, assert_computes, count_batchnorms, saved, sequential, trained
from torch import nn

import bnfold
from bnfold import BadInput

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class AttributeDict(dict):
    pass


class History(list):
    pass


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def training_checkpoint(net):
    optimiser = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3, 8, 8)).sum().backward()
    optimiser.step()
    return {
        "epoch": 3,
        "model": net.state_dict(),
        "optimizer": optimiser.state_dict(),
        "args": argparse.Namespace(lr=0.1, folder=Path("runs")),
        "best": np.float64(0.9),
        "name": np.str_("run"),
        "losses": np.arange(3.0),
        "rng": (torch.get_rng_state(), np.random.get_state()),
        "history": History([1, collections.defaultdict(list, a=[1]), collections.deque([2])]),
        "criterion": nn.CrossEntropyLoss(),
    }


def lightning_checkpoint(net):
    return {
        "pytorch-lightning_version": "2.6.0",
        "state_dict": prefixed(net.state_dict(), "model."),
        "callbacks": {"ModelCheckpoint{'monitor': None}": {"best_model_score": torch.tensor(0.5)}},
        "hyper_parameters": AttributeDict(lr=0.1),
    }


LAYOUTS = {
    "state dict": lambda net: net.state_dict(),
    "training": training_checkpoint,
    "lightning": lightning_checkpoint,
    "parallel": lambda net: prefixed(net.state_dict(), "module."),
    "nested prefixes": lambda net: {"net": prefixed(net.state_dict(), "_orig_mod.module._orig_mod.")},
    "compiled part": lambda net: {k.replace("block.", "block._orig_mod."): v for k, v in net.state_dict().items()},
    "averaged": lambda net: torch.optim.swa_utils.AveragedModel(net).state_dict(),
    "no counters": lambda net: {k: v for k, v in net.state_dict().items() if "num_batches" not in k},
    "list": lambda net: [net.state_dict(), 7],
    "attribute": lambda net: argparse.Namespace(weights=AttributeDict(net.state_dict())),
    "parameters": lambda net: net.state_dict(keep_vars=True),
    "whole": lambda net: net,
    "whole compiled": torch.compile,
    "whole parallel": lambda net: {"model": nn.DataParallel(net), "epoch": 1},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}], ids=["zip", "legacy", "p5"]
)
def test_layouts(tmp_path, layout, options):
    net = trained(Net())
    path = saved(LAYOUTS[layout](net), tmp_path, **options)
    report = bnfold.export(path, model=NET, input_shapes=SHAPE)
    assert count_batchnorms(report.model) == report.batchnorms == 2
    assert_computes(report.model, net)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("whole", [False, True])
def test_other_float_types(tmp_path, dtype, whole):
    net = trained(Net()).to(dtype)
    path = saved(net if whole else net.state_dict(), tmp_path)
    assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE).model, net.float())


def test_tensors_saved_on_a_gpu(tmp_path, monkeypatch):
    net = sequential()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    path = saved(net, tmp_path)
    assert b"cuda:1" in path.read_bytes()
    assert_computes(bnfold.export(path).model, net)


def test_content_decides_and_not_the_suffix(tmp_path):
    net = trained(Net())
    safetensors.torch.save_file(net.state_dict(), tmp_path / "weights.pt")
    saved(net.state_dict(), tmp_path, "weights.safetensors")
    for name, kind in (("weights.pt", "safetensors"), ("weights.safetensors", "torch.save")):
        report = bnfold.export(tmp_path / name, model=NET, input_shapes=SHAPE)
        assert report.format == kind
        assert_computes(report.model, net)


@pytest.mark.parametrize("trust", [False, True])
def test_class_saved_from_a_script_keeps_its_own_arguments(tmp_path, monkeypatch, trust):
    net = trained(Net(classes=7))
    with monkeypatch.context() as patch:
        for kind in (Net, type(net.block)):
            patch.setattr(kind, "__module__", "__main__")
            patch.setattr(sys.modules["__main__"], kind.__name__, kind, raising=False)
        path = saved(net, tmp_path)
    with pytest.raises(BadInput, match=r"__main__\.Net.*--model"):
        bnfold.export(path, input_shapes=SHAPE, trust=trust)
    assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE, trust=trust).model, net)


@pytest.mark.parametrize(
    "build", [lambda: timm.create_model("test_efficientnet"), lambda: torchvision.models.mobilenet_v3_small()]
)
def test_library_models_saved_whole(tmp_path, build):
    net = trained(build())
    assert_computes(bnfold.export(saved(net, tmp_path), input_shapes=["1,3,32,32"]).model, net, (3, 32, 32))


def test_torchvision_by_name_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)
    net = torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None, num_classes=3)
    path = saved(trained(net).state_dict(), tmp_path)
    spec = "torchvision:lraspp_mobilenet_v3_large"
    report = bnfold.export(path, model=spec, model_args=["num_classes=3"], input_shapes=["1,3,32,32"])
    assert list(report.outputs) == ["out"]
    assert_computes(report.model, lambda x: net(x)["out"], (3, 32, 32))


@pytest.fixture
def timm_folder(tmp_path):
    net = trained(timm.create_model("test_resnet", num_classes=4, in_chans=1))
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {
        "architecture": "test_resnet",
        "num_classes": 4,
        "model_args": {"in_chans": 1, "drop_path_rate": 0.1},
        "pretrained_cfg": {"input_size": [1, 32, 32]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, net, config


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_timm_folder(timm_folder, name):
    folder, net, _ = timm_folder
    assert_computes(bnfold.export(folder / name).model, net, (1, 32, 32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "local-dir:elsewhere"}, "timm has no model"),
        ({"architecture": "evil.py:Net"}, "timm has no model"),
        ({"model_args": {"pretrained": True}}, "may not load"),
        ({"model_args": {"checkpoint_path": "other.pt"}}, "may not load"),
        ({"model_args": {"feature_cfg": {"feature_cls": "fx"}}}, "may not load"),
        ({"model_args": [1]}, "cannot read"),
    ],
)
def test_timm_config_cannot_load_anything(timm_folder, change, message):
    folder, _, config = timm_folder
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(BadInput, match=message):
        bnfold.export(folder)


def save_program(net, path, **options):
    torch.export.save(torch.export.export(net, (torch.zeros(2, 3, 8, 8),), **options), path)


CODE_FORMATS = {
    "traced": lambda net, path: torch.jit.trace(net, torch.zeros(1, 3, 8, 8)).save(path),
    "scripted": lambda net, path: torch.jit.script(net.train()).save(path),
    "pt2": lambda net, path: save_program(net, path, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)),
    "pickle": lambda net, path: path.write_bytes(pickle.dumps(net)),
    "own class": torch.save,
}


@pytest.mark.parametrize("kind", CODE_FORMATS)
def test_formats_that_need_trust(tmp_path, kind):
    net, path = trained(Net()), tmp_path / "model.pt2"
    CODE_FORMATS[kind](copy.deepcopy(net), path)
    shapes = [] if kind in ("traced", "pt2") else SHAPE
    with pytest.raises(BadInput, match="--trust"):
        bnfold.export(path, input_shapes=shapes)
    report = bnfold.export(path, input_shapes=shapes, trust=True)
    assert count_batchnorms(report.model) == 2
    assert_computes(report.model, net)


def test_program_with_a_fixed_batch_says_so(tmp_path):
    net = trained(Net())
    save_program(net, path := tmp_path / "model.pt2")
    report = bnfold.export(path, trust=True)
    assert "fixed at 2" in report.notes[0]
    assert_computes(report.model, net, batches=[2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", [CODE_FORMATS["traced"], CODE_FORMATS["pt2"]])
def test_graph_captured_while_training_is_refused(tmp_path, capture):
    capture(sequential().train(), path := tmp_path / "model.pt2")
    with pytest.raises(BadInput, match="training mode"):
        bnfold.export(path, trust=True)


class Call:
    """Unpickles as a call."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("zipped", [False, True])
def test_no_code_runs_without_trust(tmp_path, zipped):
    net, marker = trained(Net()), tmp_path / "ran"
    content = {"model": net.state_dict(), "extra": Call(open, str(marker), "w")}
    path = saved(content, tmp_path, _use_new_zipfile_serialization=zipped)
    assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE).model, net)
    assert not marker.exists()

    path = saved(content | {"extra": Call(exec, f"open({str(marker)!r}, 'w').close()")}, tmp_path)
    with pytest.raises(BadInput, match=r"tries to run builtins\.exec"):
        bnfold.export(path, model=NET, input_shapes=SHAPE)
    assert not marker.exists()
    bnfold.export(path, model=NET, input_shapes=SHAPE, trust=True)
    assert marker.exists()


def test_a_legacy_checkpoint_cannot_have_torch_write_a_patch_file(tmp_path):
    def text(value):
        return pickle.BINUNICODE + len(value).to_bytes(4, "little") + value.encode()

    where = (
        b"}("
        + text("module")
        + text("bnfold.pytorch.checkpoints.unpickling")
        + text("qualname")
        + text("Placeholder")
        + b"u"
    )
    made = text(str(tmp_path / "marker")) + b"]" + text("dump_patches") + b"at" + where + pickle.NEWOBJ_EX
    body = b"\x80\x04(" + text("module") + b"ctorchvision.models._api\nWeightsEnum\n(" + made + text("f") * 2 + b"tQ."
    header = b"".join(pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    (path := tmp_path / "model.pt").write_bytes(header + body + pickle.dumps([], 2))
    with pytest.raises(BadInput):
        bnfold.export(path)
    assert list(tmp_path.iterdir()) == [path]


def test_hook_on_a_saved_module_is_not_dropped_or_run(tmp_path):
    net = sequential()
    net[0].register_forward_hook(print)
    with pytest.raises(BadInput, match=r"needs the code of .*print"):
        bnfold.export(saved(net, tmp_path))


def test_layer_of_a_graph_module_is_not_taken_for_the_model(tmp_path):
    net = trained(torch.fx.symbolic_trace(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())))
    path = saved(net, tmp_path)
    with pytest.raises(BadInput, match="--trust"):
        bnfold.export(path, input_shapes=SHAPE)
    assert_computes(bnfold.export(path, input_shapes=SHAPE, trust=True).model, net)


def test_no_constructor_runs(tmp_path, monkeypatch):
    net, built = sequential(), []
    path = saved({"model": net, "extra": Call(nn.Bilinear, 1, 1, 1)}, tmp_path)
    monkeypatch.setattr(nn.Bilinear, "__init__", lambda *arguments: built.append(arguments))
    with pytest.raises(BadInput, match="cannot use"):
        bnfold.export(path)
    assert not built


def with_pickle(folder, data):
    with zipfile.ZipFile(path := folder / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", data)
        archive.writestr("model/version", "3")
    return path


def test_checkpoint_cannot_choose_an_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("planted.py").write_text("open('ran', 'w').close()\nclass Net: pass")
    with pytest.raises(BadInput, match="--trust"):
        bnfold.export(with_pickle(tmp_path, b"\x80\x02cplanted\nNet\n)\x81."))
    assert not Path("ran").exists()


def test_checkpoint_cannot_change_a_class(tmp_path):
    set_attribute = b"\x80\x02ctorch.nn.modules.linear\nLinear\nN}Vdump_patches\n\x88s\x86b."
    with pytest.raises(BadInput, match="cannot read"):
        bnfold.export(with_pickle(tmp_path, set_attribute))
    assert not nn.Linear.dump_patches


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x08\x08\x12\x07pytorch", "bnfold fold"),
        (b"PK\x03\x04" + bytes(100), "cut short"),
        (b"\x40" + bytes(7) + b'{"a"', "safetensors"),
    ],
)
def test_files_that_are_no_checkpoint(tmp_path, content, message):
    (path := tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        bnfold.export(path)


def test_rival_weights_need_a_key(tmp_path):
    net, ema = trained(Net()), trained(Net(), seed=1)
    path = saved({"model": net.state_dict(), "ema": {"module": ema.state_dict(), "updates": 4}}, tmp_path)
    with pytest.raises(BadInput, match="--key model or --key ema"):
        bnfold.export(path, model=NET, input_shapes=SHAPE)
    with pytest.raises(BadInput, match="no weights under --key best: it has tensors under model, ema"):
        bnfold.export(path, model=NET, input_shapes=SHAPE, key="best")
    for key, expected in (("model", net), ("ema", ema)):
        assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE, key=key).model, expected)


def test_saved_module_with_rival_weights_needs_a_key(tmp_path):
    net, ema = sequential(), trained(sequential(), seed=1)
    for rival in (ema, ema.state_dict()):
        path = saved({"model": net, "ema": rival}, tmp_path)
        with pytest.raises(BadInput, match="--key model or --key ema"):
            bnfold.export(path)
        assert_computes(bnfold.export(path, key="ema").model, ema)


def test_part_of_a_state_dict_needs_a_key(tmp_path):
    net = trained(Net())
    path = saved({"state_dict": prefixed(net.state_dict(), "backbone.") | {"head.weight": torch.ones(2)}}, tmp_path)
    with pytest.raises(BadInput, match=r"--key state_dict\.backbone"):
        bnfold.export(path, model=NET, input_shapes=SHAPE)
    assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE, key="state_dict.backbone").model, net)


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
        (Net().state_dict(), {"model": f"{NET}x"}, "it defines Block, Net"),
        (Net().state_dict(), {"model_args": ["classes"]}, "KEY=VALUE"),
        (Net().state_dict(), {"model_args": ["width=3"]}, "unexpected keyword argument 'width'"),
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
