"""Every kind of data is read, and every pass sees the same samples or the work is refused."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch
from checkpoints import Block, Net, trained
from recalibrated import assert_settled, images
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

import bnfold
from bnfold import BadInput
from bnfold.pytorch.recalibration import data as reading
from bnfold.pytorch.recalibration import sweep


@pytest.fixture
def streamed(monkeypatch):
    """No data is kept, and a sweep holds only one batch."""
    monkeypatch.setattr(sweep, "MEMORY_BYTES", 0)
    monkeypatch.setattr(sweep, "DISK_BYTES", 0)
    monkeypatch.setattr(reading, "KEPT_BYTES", 0)


class Noisy(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.randn(3) + index


def own_generator():
    return torch.Generator().manual_seed(1)


def shuffled():
    return RandomSampler(Noisy(), generator=own_generator())


LOADERS = {
    "global generators": lambda: lambda: iter(torch.tensor(np.random.randn(64, 3)).split(8)),
    "loader's generator": lambda: DataLoader(Noisy(), 8, shuffle=True, generator=own_generator()),
    "sampler's generator": lambda: DataLoader(Noisy(), 8, sampler=shuffled()),
    "batch sampler's": lambda: DataLoader(Noisy(), batch_sampler=BatchSampler(shuffled(), 8, False)),
    "persistent workers": lambda: DataLoader(
        Noisy(), 8, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
}


def settle_two_layers(data, **options):
    """Whatever rows the first layer saw, the second must have seen too, with mean 0 and variance 1."""
    report = bnfold.recalibrate(nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)), data, **options)
    found = report.model[1].running_mean, report.model[1].running_var
    torch.testing.assert_close(found, (torch.zeros(3), torch.ones(3)), rtol=0, atol=1e-4)
    return report


@pytest.mark.parametrize("kind", LOADERS)
def test_every_pass_sees_the_same_samples(streamed, kind):
    report = settle_two_layers(LOADERS[kind](), samples=21)
    assert report.samples == 21
    assert report.passes > 1


def test_data_that_cannot_repeat_is_kept_or_refused(monkeypatch):
    generator = np.random.default_rng(0)

    def fresh():
        return iter(np.split(generator.normal(size=(64, 3)), 8))

    settle_two_layers(fresh)
    monkeypatch.setattr(reading, "KEPT_BYTES", 0)
    with pytest.raises(BadInput, match="the same in each pass"):
        settle_two_layers(fresh)


def test_the_same_samples_may_come_in_another_order(streamed):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(64, 3))
    assert settle_two_layers(lambda: iter(np.split(generator.permutation(rows), 8))).passes > 1


def test_a_loader_may_fill_one_buffer_again_and_again():
    data, buffer = images(), torch.empty(10, 3, 8, 8)
    assert_settled(bnfold.recalibrate(Net(), lambda: map(buffer.copy_, data.split(10))).model, data)


ROWS = """
import torch
from .scale import SCALE

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return torch.tensor([SCALE * index])

def loader(): return torch.utils.data.DataLoader(Rows(), 2, num_workers=1, multiprocessing_context="spawn")
"""


def test_spawned_workers_find_a_dataset_in_the_users_file(tmp_path):
    (package := tmp_path / "spawning").mkdir()
    for name, text in {"__init__.py": "", "scale.py": "SCALE = 2.0", "my-rows.py": ROWS}.items():
        (package / name).write_text(text)
    assert bnfold.recalibrate(nn.BatchNorm1d(1), f"{package}/my-rows.py:loader").model.running_mean.item() == 3
    assert "spawning.my-rows" not in sys.modules


FILES = {
    "npy": lambda file, x: np.save(file, x),
    "float64 big-endian": lambda file, x: np.save(file, x.astype(">f8")),
    "column order": lambda file, x: np.save(file, np.asfortranarray(x)),
    "labels first": lambda file, x: np.savez_compressed(file, labels=np.arange(len(x)), images=x),
    "by parameter": lambda file, x: np.savez(file, y=-x, x=x),
    "unnamed": lambda file, x: np.savez(file, x, -x),
}


@pytest.mark.parametrize("kind", FILES)
def test_files(tmp_path, kind):
    data, path = images(), tmp_path / "data"
    with path.open("wb") as file:
        FILES[kind](file, data.numpy())
    assert_settled(bnfold.recalibrate(trained(Net()), path).model, data)


def test_several_inputs():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block(3, 2)

        def forward(self, left, right):
            return self.block(left - 2 * right)

    left, right = images(), images().flip(0)
    for data in (
        [(left, right, "label")],
        [{"right": right, "label": 1, "left": left}],
        {"left": left, "right": right},
    ):
        assert_settled(bnfold.recalibrate(Two(), data).model, left, right)


def test_memory_does_not_grow_with_a_compressed_file(tmp_path, streamed):
    np.savez_compressed(path := tmp_path / "data.npz", x=np.ones((4000, 2048), np.float32))
    bnfold.recalibrate(nn.BatchNorm1d(2048), path, samples=1)  # so that nothing is left to import
    tracemalloc.start()
    report = bnfold.recalibrate(nn.BatchNorm1d(2048), path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.samples == 4000
    assert peak < 4000 * 2048 * 4 / 8


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no samples"),
        (iter([images()]), "pass a function"),
        (images() * torch.inf, "input of block.bn is not finite"),
        (images().permute(0, 2, 3, 1), "does not run on a batch"),
        ({"a": images(), "b": images()}, r"it has a, b: name the model's input\(s\) x"),
        ("missing.npy", "is no file"),
        (__file__, "not a whole .npy or .npz"),
        (lambda: 1 / 0, "division by zero"),
        (lambda batches=iter(images().split(9)): batches, "the same in each pass"),  # noqa: B008
    ],
)
def test_bad_data(streamed, data, message):
    with pytest.raises(BadInput, match=message):
        bnfold.recalibrate(Net(), data)
