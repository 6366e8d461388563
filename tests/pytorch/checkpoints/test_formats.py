"""Each kind of file, and files that are no checkpoint."""

import copy
import io
import pickle
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from checkpoints import NET, SHAPE, Net, assert_computes, count_batchnorms, saved, sequential, trained
from torch import nn

import bnfold
from bnfold import BadInput
from bnfold.pytorch.checkpoints import formats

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


class Lazy(nn.Module):
    """Each kind of tensor that a module can hold, as a view that torch has only marked as negated or conjugated."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.conv.weight = nn.Parameter(torch.randn(4, 3, 1, 1, dtype=torch.cfloat).conj().imag)
        self.register_buffer("shift", torch._neg_view(torch.arange(4.0).view(4, 1, 1)))
        self.register_buffer("phases", torch.tensor([1j, 2j, 3j, 4j]).view(4, 1, 1).conj())
        self.gain = torch._neg_view(torch.full((1,), 2.0))

    def forward(self, x):
        return (self.conv(x) + self.shift) * self.gain


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_lazy_views_keep_their_sign(tmp_path, whole, trust):
    net = Lazy().eval()
    path = saved(net if whole else net.state_dict(), tmp_path)
    assert_computes(bnfold.export(path, model=f"{__file__}:Lazy", input_shapes=SHAPE, trust=trust).model, net)
    _, loaded = formats.read(path, trust, {"Lazy": Lazy})
    assert (loaded.phases if whole else loaded["phases"]).equal(net.phases)


@pytest.mark.parametrize("capture", [lambda net, x: net, torch.jit.trace, torch.export.export])
def test_lazy_views_keep_their_sign_in_memory(capture):
    net = Lazy().eval()
    del net.phases
    captured = capture(net, (torch.zeros(2, 3, 8, 8),))
    assert_computes(bnfold.export(captured, input_shapes=["2,3,8,8"], fixed_batch=True).model, net, batches=[2])
    assert net.shift.is_neg()


@pytest.mark.parametrize(("extra", "message"), [(({"doubled": True},), "unknown flag"), (({}, 2), "needs --trust")])
def test_nothing_that_is_saved_with_a_tensor_is_dropped_in_silence(tmp_path, extra, message):
    class FromTheFuture:
        def __reduce__(self):
            rebuild, arguments = torch.ones(1).__reduce_ex__(2)
            return rebuild, (*arguments, *extra)

    with pytest.raises(BadInput, match=message):
        formats.read(saved({"weight": FromTheFuture()}, tmp_path), False, {})


class Subclass(torch.Tensor):
    pass


def test_a_subclass_of_tensor_in_a_saved_module_needs_its_code(tmp_path, monkeypatch):
    monkeypatch.setattr(Subclass, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "Subclass", Subclass, raising=False)
    net = sequential()
    net[1].running_mean = net[1].running_mean.as_subclass(Subclass)
    with pytest.raises(BadInput, match=r"needs the code of __main__\.Subclass"):
        bnfold.export(saved(net, tmp_path))
