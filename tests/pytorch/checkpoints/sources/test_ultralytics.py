"""Checkpoints that Ultralytics' trainer saved."""

import copy
import socket
import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from checkpoints import saved
from PIL import Image

import bnfold
from bnfold import BadInput
from bnfold.pytorch.checkpoints.sources.ultralytics import Ultralytics

BACKBONE = [[-1, 1, "Conv", [16, 3, 2]], [-1, 1, "Conv", [16, 3, 2]], [-1, 1, "C2f", [16]], [-1, 1, "Conv", [16, 3, 2]]]


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))
        try:
            return Ultralytics().library()
        except BadInput as failure:  # also where OpenCV lacks libGL
            pytest.skip(str(failure))


def checkpoint(ultralytics, folder, head, arguments=()):
    torch.manual_seed(0)
    kind = ultralytics.nn.tasks.SegmentationModel if head == "Segment" else ultralytics.nn.tasks.DetectionModel
    net = kind({"nc": 2, "backbone": BACKBONE, "head": [[[2, 3], 1, head, ["nc", *arguments]]]}, verbose=False)
    stale = copy.deepcopy(net)
    for layer in net.modules():
        layer.momentum = None
    net(torch.rand(4, 3, 32, 32))
    net.names, net.args = {0: "cat", 1: "dog"}, ultralytics.utils.DEFAULT_CFG
    settings = {"imgsz": 30, "task": "segment" if head == "Segment" else "detect"}
    return saved({"model": stale, "ema": net.half(), "train_args": settings}, folder, "best.pt")


@pytest.mark.parametrize(("head", "arguments"), [("Detect", ()), ("v10Detect", ()), ("Segment", (4, 16))])
def test_its_own_loader_predicts_the_same_from_the_export(ultralytics, tmp_path, head, arguments, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))  # its predictor takes up to 8
    path = checkpoint(ultralytics, tmp_path, head, arguments)
    report = bnfold.export(path, tmp_path / "best.onnx", fold=True)
    assert report.inputs == {"images": ("batch", 3, 32, 32)}
    assert list(report.outputs) == ["output0", "output1"][: 1 + (head == "Segment")]
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    wanted, got = (ultralytics.YOLO(file)(image, conf=1e-6, max_det=5)[0] for file in (path, report.output))
    assert (got.names, len(got)) == ({0: "cat", 1: "dog"}, len(wanted))
    torch.testing.assert_close(got.boxes.data, wanted.boxes.data, rtol=1e-3, atol=1e-5)


def its_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "ultralytics"]


def test_import_neither_reaches_the_network_nor_may_install(ultralytics, tmp_path, monkeypatch):
    monkeypatch.delenv("YOLO_OFFLINE", raising=False)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it went to the network"))
    for name in its_modules():
        monkeypatch.delitem(sys.modules, name)
    # Afterwards, drop the second copy of the library, and the functions that it puts into other libraries.
    with patch.dict(sys.modules), patch.object(Image, "open", Image.open), patch.object(torch, "save", torch.save):
        fresh = Ultralytics().library()
        assert fresh.utils is not ultralytics.utils
        assert not fresh.utils.AUTOINSTALL


def test_missing_library_is_named(ultralytics, tmp_path, monkeypatch):
    path = checkpoint(ultralytics, tmp_path, "Detect")
    for name in its_modules():
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(BadInput, match="pip install ultralytics"):
        bnfold.export(path)
