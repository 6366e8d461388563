"""The statistics are exact for any forward code, whether or not its activations fit in memory."""

import errno
import itertools
import mmap
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from checkpoints import Block, Net, trained
from recalibrated import assert_settled, images
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnfold
from bnfold import CheckFailed
from bnfold.pytorch.recalibration import data as reading
from bnfold.pytorch.recalibration import sweep
from bnfold.pytorch.recalibration.activations import Activations


class Wired(nn.Module):
    """Three blocks and a spare, connected by any function."""

    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c, self.spare = Block(3, 3), Block(3, 3), Block(3, 3), Block(3, 3)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


def through_a_view(m, x):
    buffer = torch.zeros_like(x)
    buffer[:, :2].add_(m.a(x)[:, :2])
    return m.c(m.b(buffer + x))


def routed(m, x):
    bright = x.mean((1, 2, 3)) > 3
    return [m.c(block(x[rows])) for block, rows in ((m.a, bright), (m.b, ~bright)) if rows.any()]


def through_an_attribute(m, x):
    m.skip = m.a(x)
    return m.c(m.b(m.skip) + m.skip)


def small_batches_only(m, x):
    assert len(x) < 20 or x.dtype == torch.float64  # the test's own run takes all the data
    return m.c(m.b(m.a(x)))


def routed_late(m, x):
    y = m.a(x)
    bright = y.mean((1, 2, 3)) > 0.4
    return m.b(y[bright]), m.c(y[~bright])


# With the passes that each takes when everything fits.
WIRINGS = {
    "chain": (lambda m, x: m.c(m.b(m.a(x))), 1),
    "parallel": (lambda m, x: m.a(x) + m.b(x) + m.c(x), 1),
    "residual": (lambda m, x: m.c(m.a(x) + m.b(x)), 1),
    "out of order": (lambda m, x: m.a(m.b(m.c(x).detach())), 1),
    "input changed in place": (lambda m, x: m.c(m.b(m.a(x.mul_(2)))), 1),
    "through a view": (through_a_view, 1),
    "through numpy": (lambda m, x: m.c(m.b(torch.from_numpy(m.a(x).numpy().copy()))), 1),
    "through an attribute": (through_an_attribute, 1),
    "siamese": (lambda m, x: m.c(m.b(m.a(x)) - m.b(m.a(-x))), None),
    "image by image": (lambda m, x: m.c(m.b(torch.cat([m.a(image[None]) for image in x]))), None),
    "small batches only": (small_batches_only, None),
    "routed": (routed, None),
    "routed by a layer's output": (routed_late, None),
    "recurrent": (lambda m, x: m.c(m.b(m.a(m.a(x) + x))), None),
}


@pytest.fixture(params=["memory", "disk", "nowhere"])
def room(request, monkeypatch):
    """Where the activations of all the data fit."""
    if request.param != "memory":
        monkeypatch.setattr(sweep, "MEMORY_BYTES", 0)
    if request.param != "disk":
        monkeypatch.setattr(sweep, "DISK_BYTES", 0)
    return request.param


@pytest.mark.parametrize("name", WIRINGS)
def test_every_wiring_is_settled(room, name):
    torch.manual_seed(0)
    wiring, passes = WIRINGS[name]
    data = images()
    report = bnfold.recalibrate(trained(Wired(wiring)), data.split([1, 16, 16, 17]))
    assert_settled(report.model, data)
    assert (report.samples, report.unused) == (50, ("spare.bn",))
    assert room == "nowhere" or passes in (None, report.passes)


def test_a_sweep_over_a_part_of_the_data_saves_passes(monkeypatch):
    torch.manual_seed(0)
    net, data = nn.Sequential(Block(3, 8), *(Block(8, 8) for _ in range(19))), images(400)
    monkeypatch.setattr(sweep, "MEMORY_BYTES", 400_000)
    monkeypatch.setattr(sweep, "DISK_BYTES", 0)
    report = bnfold.recalibrate(net, data, batch_size=20)
    assert 1 < report.passes <= len(net) / 2
    assert_settled(report.model, data)


def test_images_of_several_sizes():
    torch.manual_seed(0)
    batches = [images(6)[..., :width] for width in (8, 5, 8, 3)]
    last = bnfold.recalibrate(nn.Sequential(Block(3, 3), nn.BatchNorm2d(3), nn.BatchNorm2d(3)), batches).model[2]
    torch.testing.assert_close(
        (last.running_mean, last.running_var), (torch.zeros(3), torch.ones(3)), rtol=0, atol=1e-4
    )


def test_an_input_without_rows():
    class Scaled(nn.BatchNorm2d):
        def forward(self, x, gain):
            return super().forward(x * gain)

    layer = bnfold.recalibrate(Scaled(3), [(part, torch.tensor(2.0)) for part in images().split(9)]).model
    torch.testing.assert_close(layer.running_mean, 2 * images().mean((0, 2, 3)))


def test_noise_in_eval_mode_is_the_same_in_every_pass():
    net = Wired(lambda m, x: m.c(m.b(nn.functional.dropout(m.a(x)))))
    assert bnfold.recalibrate(net, images(), batch_size=8).passes <= 4


def test_a_layer_that_only_stale_statistics_lead_to_stays_as_it_was():
    net = trained(Wired(lambda m, x: [m.b(x) for image in x if m.a.bn(image[None]).max() > 4]))
    report = bnfold.recalibrate(net, images(8))
    assert "b.bn" in report.unused
    torch.testing.assert_close(report.model.b.state_dict(), net.b.state_dict(), rtol=0, atol=0)


def test_layers_that_share_their_statistics():
    net = Wired(lambda m, x: m.a.bn(x))
    net.b.bn.running_mean, net.b.bn.running_var = net.a.bn.running_mean, net.a.bn.running_var
    assert_settled(bnfold.recalibrate(net, images()).model, images())


def test_a_model_that_never_repeats_itself_is_refused():
    net = Wired(lambda m, x, runs=iter(range(10**6)): m.a(x + next(runs)))  # noqa: B008
    with pytest.raises(CheckFailed, match=r"a\.bn do not settle"):
        bnfold.recalibrate(net, images(4))


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_batch_size_and_order_make_no_difference(batch_size):
    data = images()
    loader = DataLoader(TensorDataset(data, torch.zeros(50)), batch_size, shuffle=True)
    assert_settled(bnfold.recalibrate(trained(Net()), loader).model, data)


class ChannelsLast(nn.BatchNorm1d):
    axis = -1

    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


def test_other_kinds_of_batchnorm():
    net = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), nn.ReLU(), ChannelsLast(8), nn.SyncBatchNorm(3))
    data = images()
    report = bnfold.recalibrate(net, data, batch_size=9)
    assert_settled(report.model, data)
    assert report.layers[0].mean_shift is None
    torch.testing.assert_close(report.model(data[:1]), report.model(data)[:1])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_activations_past_the_budget_are_on_disk_and_leave_no_file(monkeypatch, tmp_path):
    """Each batch holds 2 MiB in each tensor, and reads its skip connection between two BatchNorms."""
    monkeypatch.setattr(sweep, "MEMORY_BYTES", 2**22)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seen = []

    def wiring(m, x):
        wide = x.repeat(1, 1, 32, 42)
        y = m.b.bn(m.a.bn(wide) + wide)
        seen.append(resident_bytes())
        return m.c.bn(y) + wide

    report = bnfold.recalibrate(Wired(wiring), images(128), batch_size=2)
    assert report.passes == 1
    before, *in_sweep = seen[: 1 + 64]  # one batch is tried first, and the pass that follows keeps none
    assert max(in_sweep) - before < 64 * 2**21 / 4
    assert not list(tmp_path.iterdir())


def test_a_full_disk_costs_only_passes(monkeypatch):
    spill, calls = Activations.spill, itertools.count()

    def filling(self):
        if next(calls) % 7 == 6:
            raise OSError(errno.ENOSPC, "No space left on device")
        spill(self)

    monkeypatch.setattr(sweep, "MEMORY_BYTES", 0)
    monkeypatch.setattr(Activations, "spill", filling)
    report = bnfold.recalibrate(trained(Wired(WIRINGS["chain"][0])), images(), batch_size=10)
    assert report.passes > 1
    assert_settled(report.model, images())


def test_a_mode_that_spans_a_batchnorm_does_not_leak():
    def wiring(m, x):
        with torch.autocast("cpu"):
            y = m.a.bn(x)
        return m.c(m.b(y))

    assert_settled(bnfold.recalibrate(trained(Wired(wiring)), images(), batch_size=10).model, images())


def test_a_random_model_does_not_change_what_a_random_loader_yields(monkeypatch):
    monkeypatch.setattr(reading, "KEPT_BYTES", 0)
    net = Wired(lambda m, x: m.b(m.a(x) + 0 * torch.randn(1)))
    assert bnfold.recalibrate(net, lambda: (torch.randn(4, 3, 8, 8) for _ in range(3))).passes == 1
