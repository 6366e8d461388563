"""timm's folders."""

import json

import pytest
import safetensors.torch
import timm
from checkpoints import assert_computes, trained

import bnfold
from bnfold import BadInput

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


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


def test_arguments_that_only_sound_like_loading(tmp_path):
    sizes = {"depths": (1, 1), "num_heads": (1, 1), "embed_dim": 16, "img_size": 32, "pretrained_window_sizes": (4, 4)}
    net = trained(timm.create_model(name := "swinv2_tiny_window8_256", **sizes))
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": name, "model_args": sizes | {"pretrained": False}, "input_size": [3, 32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_computes(bnfold.export(tmp_path).model, net, (3, 32, 32))
