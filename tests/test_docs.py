"""Runs every example of the README and the manual, among files like those that it speaks of."""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import bnfold

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}:{number}": block
    for page in PAGES
    for number, block in enumerate(
        re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
    if not re.match("make |pip ", block[1])  # these set up the environment that the tests run in
}
# These run in processes of their own: the quick start, exactly as typed, and Python that needs no torch, some of which
# registers rules and passes. The rest share this process, since a new one takes up to ten seconds to import torch.
ON_THEIR_OWN = ("README.md:1", "architecture.md", "python.md")

NET = """
from torch import nn

def Net(classes):
    features = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(8, classes))
"""
DATA = """
import numpy
from torch.utils.data import DataLoader

def loader():
    return DataLoader(numpy.load("train.npy"), batch_size=4)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "net.py").write_text(NET)
    (folder / "data.py").write_text(DATA)
    torch.manual_seed(0)
    net, resnet = runpy.run_path(folder / "net.py")["Net"](10), timm.create_model("resnet18").state_dict()
    net.example_input_array = torch.zeros(1, 3, 32, 32)
    torch.save(net, folder / "model.pt")
    torch.save({"epoch": 3, "state_dict": net.state_dict()}, folder / "last.ckpt")
    torch.save({"model": resnet, "ema": resnet}, folder / "best.pth")
    (hub := folder / "resnet18.a1_in1k").mkdir()
    save_file(resnet, hub / "model.safetensors")
    (hub / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    images = np.random.default_rng(0).random((16, 3, 32, 32), np.float32)
    np.save(folder / "train.npy", images)
    np.savez(folder / "samples.npz", input=images[:2])
    bnfold.export(folder / "model.pt", folder / "model.onnx")
    return folder


def run_program(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PET_MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def run_line(cli, line):
    """A call of bnfold runs in this process, and anything else in a shell."""
    call, _, target = line.partition(" > ")
    program, *arguments = shlex.split(call, comments=True)
    if program != "bnfold":
        run_program("bash", "-ec", line)
        return
    result = cli(*arguments)
    assert result.exit_code == 0, result.stderr
    if target:
        Path(target).write_text(result.stdout)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(project, cli, tmp_path, monkeypatch, name):
    shutil.copytree(project, tmp_path, copy_function=os.link, dirs_exist_ok=True)  # bnfold edits no file in place
    language, code = EXAMPLES[name]
    code = re.sub(r"--min-speedup \S+", "--min-speedup 0.01", code)  # a toy model gains nothing, and no test is timed
    if name.startswith(ON_THEIR_OWN):
        run_program(*(["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]), code)
    elif language == "sh":
        for line in code.replace("\\\n", "").splitlines():
            run_line(cli, line)
    else:
        monkeypatch.syspath_prepend(tmp_path)
        try:
            exec(code, {})
        finally:
            for module in ("net", "data"):  # other tests have modules of these names
                sys.modules.pop(module, None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
