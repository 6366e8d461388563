"""torchvision's networks by name."""

import pytest
import torch
import torchvision
from checkpoints import assert_computes, saved, trained

import bnfold

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_torchvision_by_name_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)
    net = torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None, num_classes=3)
    path = saved(trained(net).state_dict(), tmp_path)
    spec = "torchvision:lraspp_mobilenet_v3_large"
    report = bnfold.export(path, model=spec, model_args=["num_classes=3"], input_shapes=["1,3,32,32"])
    assert list(report.outputs) == ["out"]
    assert_computes(report.model, lambda x: net(x)["out"], (3, 32, 32))
