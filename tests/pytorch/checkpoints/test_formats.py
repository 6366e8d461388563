"""Each kind of file, and files that are no checkpoint."""

import copy
import io
import pickle
import zipfile

import pytest
import safetensors.torch
import torch
from checkpoints import NET, SHAPE, Net, assert_computes, count_batchnorms, saved, sequential, trained
from torch import nn

import bnfold
from bnfold import BadInput

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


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


def test_the_reader_that_tells_the_format_is_the_one_that_loads(tmp_path, monkeypatch):
    """Of two directories in one archive, Python's zipfile reads the last and torch the first."""
    torch.jit.save(torch.jit.script(nn.ReLU()), script := io.BytesIO())
    with zipfile.ZipFile(script) as old, zipfile.ZipFile(plain := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    data = plain.getvalue()
    end = data.rindex(b"PK\5\6")
    directory = data[int.from_bytes(data[end + 16 : end + 20], "little") : end]
    (path := tmp_path / "model.pt").write_bytes(data[:end] + directory.replace(b"ts.pkl", b"ts.txt") + data[end:])
    loads = []
    monkeypatch.setattr(torch.jit, "load", lambda *arguments, **_: loads.append(arguments))
    with pytest.raises(BadInput, match=r"TorchScript.*--trust"):
        bnfold.export(path, input_shapes=["1,2"])
    assert not loads
