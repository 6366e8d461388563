"""Two processes under torchrun, on loopback, give the statistics that one gives."""

import json
import os
import subprocess
import sys

import pytest
import torch
from checkpoints import assert_computes, saved, sequential

import bnfold
from bnfold.pytorch.recalibration.ranks import Group

DATA = """
import torch
from torch.utils.data import DataLoader

def stream():
    return DataLoader(torch.load("images.pt"), batch_size=7, shuffle=True)

def shard():
    return torch.load("images.pt").tensor_split([9])[torch.distributed.get_rank()].split(7)
"""
# Starting the processes takes most of the time, so they export twice: in the caller's group, and in one that the
# command line forms.
SCRIPT = """
import os, pathlib, runpy
from torch import distributed
import bnfold

store = distributed.FileStore("store", 2)
distributed.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
report = bnfold.export("model.pt", "stream.onnx", recalibrate="data.py:stream")
if report.output:
    pathlib.Path("stream.json").write_text(report.to_json())
distributed.destroy_process_group()

runpy.run_module("bnfold", run_name="__main__")
"""


def test_ranks_share_a_stream_or_keep_their_shards_and_pool_their_moments(tmp_path):
    net = sequential().append(torch.nn.BatchNorm1d(5))
    images = torch.randn(40, 3, 8, 8) + torch.linspace(-2, 6, 40).view(-1, 1, 1, 1)
    saved(net, tmp_path)
    saved(images, tmp_path, "images.pt")
    (tmp_path / "data.py").write_text(DATA)
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    export = "script.py export model.pt -o shard.onnx --json --recalibrate data.py:shard"
    result = subprocess.run(
        [sys.executable, *f"{torchrun} {rendezvous} {export}".split()],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    expected = bnfold.recalibrate(net, images).model
    for name, text in {"stream": (tmp_path / "stream.json").read_text(), "shard": result.stdout}.items():
        report = json.loads(text)["recalibration"]
        assert (report["processes"], report["samples"], report["passes"]) == (2, 40, 1), name
        assert_computes(tmp_path / f"{name}.onnx", expected)


@pytest.mark.parametrize(("local_rank", "visible", "index"), [("1", 4, 1), (None, 4, 2), ("1", 1, 0)])
def test_each_rank_takes_its_own_gpu(monkeypatch, local_rank, visible, index):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": local_rank} if local_rank else {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert Group(rank=6, size=8).device("cuda") == torch.device("cuda", index)
