"""Recalibration, judged by what each BatchNorm's input really is in the final model."""

import copy
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import torch
from checkpoints import Block, Net, assert_computes, sequential, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnfold
from bnfold import BadInput


def images(count=50):
    """Sorted by brightness, so that the variance between batches matters."""
    noise = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return noise + torch.linspace(-2, 6, count).view(-1, 1, 1, 1)


def assert_settled(module, *inputs):
    """Runs all the data at once in float64, and compares each layer's statistics with its input's."""
    module, seen = copy.deepcopy(module).double(), defaultdict(list)
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            axis = getattr(layer, "axis", 1)
            layer.register_forward_pre_hook(
                lambda layer, x, axis=axis: seen[layer].append(x[0].movedim(axis, 0).flatten(1).clone())
            )
    with torch.no_grad():
        module(*(tensor.double() for tensor in inputs))
    assert seen
    for layer, parts in seen.items():
        variance, mean = torch.var_mean(torch.cat(parts, 1), 1, correction=0)
        torch.testing.assert_close(layer.running_mean, mean, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(layer.running_var, variance, rtol=1e-4, atol=1e-8)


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


WIRINGS = {
    "chain": (lambda m, x: m.c(m.b(m.a(x))), 3),
    "parallel": (lambda m, x: m.a(x) + m.b(x) + m.c(x), 1),
    "residual": (lambda m, x: m.c(m.a(x) + m.b(x)), 2),
    "out of order": (lambda m, x: m.a(m.b(m.c(x).detach())), 3),
    "siamese": (lambda m, x: m.c(m.b(m.a(x)) - m.b(m.a(-x))), 3),
    "input changed in place": (lambda m, x: m.c(m.b(m.a(x.mul_(2)))), 3),
    "through a view": (through_a_view, 3),
    "through numpy": (lambda m, x: m.c(m.b(torch.from_numpy(m.a(x).numpy().copy()))), 3),
    "image by image": (lambda m, x: m.c(m.b(torch.cat([m.a(image[None]) for image in x]))), 3),
    "routed": (routed, None),
    "recurrent": (lambda m, x: m.c(m.b(m.a(m.a(x) + x))), None),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_every_wiring_is_settled_in_as_few_passes_as_it_is_deep(name):
    torch.manual_seed(0)
    wiring, passes = WIRINGS[name]
    data = images()
    report = bnfold.recalibrate(trained(Wired(wiring)), data.split([1, 16, 16, 17]))
    assert_settled(report.model, data)
    assert (report.samples, report.unused) == (50, ("spare.bn",))
    assert passes in (None, report.passes)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_batch_size_and_order_make_no_difference(batch_size):
    data = images()
    loader = DataLoader(TensorDataset(data, torch.zeros(50)), batch_size, shuffle=True)
    assert_settled(bnfold.recalibrate(trained(Net()), loader).model, data)


def test_argument_and_random_state_are_left_alone():
    net, data = trained(Net()).train(), images()
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    result = bnfold.recalibrate(net, DataLoader(data, 8, shuffle=True)).model
    assert net.training and not result.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(dict(result.named_parameters()), dict(net.named_parameters()), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_pass_stops_at_the_last_layer_that_it_needs():
    calls = []
    net = sequential()
    net[-1].register_forward_hook(lambda *_: calls.append(1))
    bnfold.recalibrate(net, images(), batch_size=5)
    assert len(calls) == 1  # to find out how the layers are connected


def test_report_says_how_far_the_statistics_moved():
    report = bnfold.recalibrate(nn.BatchNorm1d(2), torch.tensor([[2.0, -1], [10, 1]]))
    (layer,) = report.layers
    assert (layer.mean_shift, layer.std_ratio) == pytest.approx((6 / 4, 4), rel=1e-4)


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


def test_samples_takes_the_same_ones_in_every_pass():
    data, orders = images(), []

    def shuffled():
        orders.append(np.random.permutation(50))
        return iter(data[orders[-1]].split(8))

    report = bnfold.recalibrate(trained(Net()), shuffled, samples=21)
    assert report.samples == 21
    assert_settled(report.model, data[orders[0][:21]])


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


def test_memory_does_not_grow_with_a_compressed_file(tmp_path):
    np.savez_compressed(path := tmp_path / "data.npz", x=np.ones((4000, 2048), np.float32))
    bnfold.recalibrate(nn.BatchNorm1d(2048), path, samples=1)  # so that nothing is left to import
    tracemalloc.start()
    report = bnfold.recalibrate(nn.BatchNorm1d(2048), path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.samples == 4000
    assert peak < 4000 * 2048 * 4 / 8


def test_output_is_a_state_dict(tmp_path):
    net, data = trained(Net()), images()
    report = bnfold.recalibrate(net, data, tmp_path / "settled.pt")
    assert report.model is None
    net.load_state_dict(torch.load(report.output))
    assert_settled(net, data)


def test_export_takes_statistics_and_shape_from_the_data():
    net, data = trained(Net()), images()
    report = bnfold.export(net, recalibrate=data)
    assert_computes(report.model, bnfold.recalibrate(net, data).model)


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
def test_bad_data(data, message):
    with pytest.raises(BadInput, match=message):
        bnfold.recalibrate(Net(), data)


def test_unknown_device():
    with pytest.raises(BadInput, match="--device abacus"):
        bnfold.recalibrate(Net(), images(), device="abacus")
