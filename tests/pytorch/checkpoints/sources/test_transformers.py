"""Folders that transformers saved."""

import json
import socket
import sys

import pytest
from checkpoints import assert_computes, count_batchnorms, trained

import bnfold
from bnfold import BadInput

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it went to the network"))


@pytest.fixture
def net(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    net = trained(transformers.ResNetForImageClassification(config))
    net.save_pretrained(tmp_path, max_shard_size="2KB")
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32}')
    return net


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_sharded_folder_needs_no_flag(tmp_path, net, capfd):
    capfd.readouterr()
    amend(tmp_path / "config.json", attn_implementation="some/kernel", auto_map={"AutoModel": "planted.Net"})
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), "utf-8-sig")
    report = bnfold.export(tmp_path, fold=True)
    assert (report.inputs, report.outputs) == ({"pixel_values": ("batch", 3, 32, 32)}, {"logits": ("batch", 3)})
    assert (count_batchnorms(report.model), capfd.readouterr()) == (0, ("", ""))
    assert_computes(report.model, lambda x: net(x).logits, (3, 32, 32))


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"size": {"height": 16, "width": 24}}, (16, 24)),
        ({"size": {"shortest_edge": 32}, "crop_size": {"height": 16, "width": 16}}, (16, 16)),
        ({"size": {"shortest_edge": 24, "longest_edge": 40}, "crop_size": 16, "do_center_crop": False}, (24, 24)),
    ],
)
def test_size_is_the_preprocessors_and_the_class_can_be_chosen(tmp_path, net, settings, size):
    amend(tmp_path / "preprocessor_config.json", **settings)
    report = bnfold.export(tmp_path, model="transformers:ResNetModel", outputs="pooler_output")
    assert report.inputs["pixel_values"][2:] == size
    assert_computes(report.model, lambda x: net.resnet(x).pooler_output, (3, *size))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depths": [2]}, "the folder lacks"),
        ({"hidden_act": "RELU"}, "no entry 'RELU'"),
        ({"embedding_size": 4}, "other shapes for"),
        ({"architectures": ["ResNetModel"]}, "no place for classifier"),
        ({"architectures": ["pipeline"]}, "has no model 'pipeline'"),
        ({"architectures": None}, "--model transformers:CLASS"),
        ({"backbone_config": {"backbone": "hf-hub:some/net"}}, "may not load"),
        ({"backbone_kwargs": {"checkpoint_path": "other.pt"}}, "may not load"),
    ],
)
def test_config_that_does_not_fit_or_loads_something(tmp_path, net, changes, message):
    amend(tmp_path / "config.json", **changes)
    with pytest.raises(BadInput, match=message):
        bnfold.export(tmp_path)


def test_detr_with_a_timm_backbone_as_older_versions_describe_it(tmp_path):
    backbone = {"backbone": "test_resnet", "backbone_kwargs": {"out_indices": [1]}}
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    described = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[1])
    net = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=described, **sizes)).eval()
    net.save_pretrained(tmp_path)
    amend(tmp_path / "config.json", backbone_config=None, **backbone)
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"size": [32, 32]}}')
    report = bnfold.export(tmp_path, outputs="pred_boxes")
    assert report.outputs == {"pred_boxes": ("batch", 100, 4)}
    assert_computes(report.model, lambda x: net(x).pred_boxes, (3, 32, 32))


def test_missing_library_is_named(tmp_path, net, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(BadInput, match="pip install transformers"):
        bnfold.export(tmp_path)
