"""Without --trust, a checkpoint runs no code. Every file here is harmless if it does."""

import argparse
import collections
import contextlib
import functools
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from checkpoints import NET, SHAPE, Net, assert_computes, saved, sequential, trained
from torch import nn
from torch.nn.utils import prune

import bnfold
from bnfold import BadInput
from bnfold.pytorch.checkpoints import formats

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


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


def short_mobilenet():
    """One block of each kind that MobileNetV3 has."""
    block = torchvision.models.mobilenetv3.InvertedResidualConfig
    blocks = [block(16, 3, 16, 16, True, "RE", 2, 1, 1), block(16, 5, 32, 16, False, "HS", 1, 1, 1)]
    return torchvision.models.MobileNetV3(blocks, last_channel=32, num_classes=10)


@pytest.mark.parametrize("build", [lambda: timm.create_model("test_efficientnet"), short_mobilenet])
def test_library_models_saved_whole(tmp_path, build):
    net = trained(build())
    assert_computes(bnfold.export(saved(net, tmp_path), input_shapes=["1,3,32,32"]).model, net, (3, 32, 32))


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
    assert_computes(bnfold.export(path).model, net)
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


def real_objects(content):
    """The classes, functions and bound methods that can be reached from what was loaded."""
    found, queue, seen = [], [content], set()
    for item in queue:
        if id(item) not in seen and not seen.add(id(item)):
            if isinstance(item, dict | list | tuple):
                queue += [*item, *(item.values() if isinstance(item, dict) else ())]
            elif isinstance(item, nn.Module):
                queue += [vars(item), getattr(item, "arguments", ())]
            elif isinstance(item, slice):
                queue += [item.start, item.stop, item.step]
            elif callable(item) and not getattr(item, "__module__", "").startswith("bnfold."):
                found.append(item)
    return found


def asking_for(*names):
    parameters = nn.ParameterDict()
    parameters._keys = dict.fromkeys(names)
    return parameters


@pytest.mark.parametrize("container", [dict, collections.OrderedDict])
def test_a_pickle_gets_no_attribute_of_a_layer(tmp_path, container):
    path = saved({"loot": Call(container, asking_for("__class__", "__init__"))}, tmp_path)
    with contextlib.suppress(BadInput):
        assert real_objects(formats.read(path, False, {})[1]) == []


def test_forward_gets_no_attribute_of_a_layer(tmp_path):
    net = sequential()
    net[0].table = asking_for("__class__")
    with pytest.raises(BadInput, match=r"needs the code of .*ParameterDict"):
        bnfold.export(saved(net, tmp_path))


def test_no_function_or_method_of_a_library_runs_on_the_pickles_arguments(tmp_path, monkeypatch):
    net, calls = sequential(), []
    path = saved([net, Call(nn.functional.silu, 1), Call(set, nn.Sequential())], tmp_path)
    monkeypatch.setattr(nn.functional, "silu", calls.append)
    monkeypatch.setattr(nn.Sequential, "__iter__", lambda self: calls.append(self) or iter(()))
    with contextlib.suppress(BadInput):
        formats.read(path, False, {})
    assert not calls


def test_torch_is_given_nothing_that_it_would_call_back(tmp_path):
    impostor = collections.OrderedDict()
    impostor.__torch_function__ = argparse.Namespace
    path = saved([Call(torch._utils._rebuild_device_tensor_from_cpu_tensor, torch.ones(1), impostor)], tmp_path)
    with pytest.raises(BadInput, match="expected dtype"):
        formats.read(path, False, {})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("forward", nn.functional.relu),
        ("__deepcopy__", nn.functional.relu),
        ("weights", torchvision.models.ResNet18_Weights.DEFAULT),  # it can download
        ("function", nn.functional.embedding),
        ("function", functools.partial(print, 1)),
    ],
)
def test_a_layer_that_holds_more_than_it_needs_is_refused(tmp_path, name, value):
    net = sequential()
    vars(net[2])[name] = value
    with pytest.raises(BadInput, match=r"needs the code of .*--trust"):
        bnfold.export(saved(net, tmp_path))


def pruned():
    layer = nn.Linear(2, 2)
    return prune.Identity.apply(layer, "weight")


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (lambda: nn.GRU(2, 2), "_flat_weights_names", ["weight_ih_l0", "__class__"]),
        (lambda: nn.GRU(2, 2), "_all_weights", [["compile"]]),
        (pruned, "_tensor_name", "_flat_weights_names"),
        (lambda: timm.create_model("test_vit", features_only=True), "layer_names", ["__getattribute__"]),
    ],
)
def test_saved_names_can_lead_to_nothing_but_weights(tmp_path, build, name, value):
    vars(holder := build())[name] = value
    vars(net := nn.ReLU())["holder"] = holder
    with pytest.raises(BadInput, match="needs the code of"):
        bnfold.export(saved(net, tmp_path))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.LSTM(4, 4, 2, bidirectional=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
    ],
)
def test_what_real_layers_hold_is_rebuilt(tmp_path, layer):
    net = trained(layer())
    _, loaded = formats.read(saved(net, tmp_path), False, {})
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(loaded(x), net(x))


def test_a_detector_is_rebuilt_with_its_helpers(tmp_path):
    detection = torchvision.models.detection
    head = detection.rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 8, 0.5, {"testing": 4}, {"testing": 4}, 0.7)
    _, loaded = formats.read(saved(head, tmp_path), False, {})
    assert (loaded.box_coder.weights, loaded.box_similarity) == (head.box_coder.weights, torchvision.ops.box_iou)
