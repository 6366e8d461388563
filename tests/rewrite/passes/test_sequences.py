"""Convolutions over a sequence move to a height of 1."""

import numpy as np
import onnx
import pytest
from graphs import TOLERANCE, build, error, left, operators

import bnfold

CHANNELS = 128


def depthwise(g, x, rank, taps=51, **attributes):
    return g.conv(x, (taps, 1)[: rank - 2], CHANNELS, CHANNELS, group=CHANNELS, **attributes)


def sequence(g, rank, length=512):
    return g.input("batch", CHANNELS, length, *[1] * (rank - 3))


def kernels(model):
    shapes = {tensor.name: tuple(tensor.dims[2:]) for tensor in model.graph.initializer}
    return [shapes[node.input[1]] for node in model.graph.node if node.op_type == "Conv"]


def checked(recipe, dtype=np.float32, opset=18, **options):
    model = build(recipe, dtype=dtype, opset=opset)
    report = bnfold.fold(model, verify=False, **options)
    onnx.checker.check_model(report.model, full_check=True)
    assert error(model, report.model, size=40) <= TOLERANCE[dtype]
    return report


def pool(name, **attributes):
    def recipe(g, x, one):
        window = {"kernel_shape": [3, *one], "strides": [2, *one], "pads": [1, *[0] * len(one), 2, *[0] * len(one)]}
        return getattr(g, name)(x, **window, **attributes)

    return recipe


def reflected(g, x, one):
    pads = [0, 0, 3, *[0] * len(one), 0, 0, 1, *[0] * len(one)]
    return g.Pad(x, pads, mode="reflect") if g.opset >= 11 else g.Pad(x, pads=pads, mode="reflect")


# Each gets a tensor, and its dimensions after the sequence's.
BETWEEN = {
    "a BatchNorm": lambda g, x, one: g.bn(x, CHANNELS),
    "a slope for each channel": lambda g, x, one: g.PRelu(g.Sin(x), g.normal(CHANNELS, 1, *one)),
    "a constant for each position": lambda g, x, one: g.Max(x, g.normal(512, *one)),
    "a constant for both": lambda g, x, one: g.Max(x, g.normal(1, CHANNELS, 512, *one)),
    "a gate": lambda g, x, one: g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x))),
    "a max pool": pool("MaxPool"),
    "an average pool": pool("AveragePool", count_include_pad=0),
    "a reflection": reflected,
    "a Concat": lambda g, x, one: g.conv(g.Concat(x, g.Sin(x), axis=1), (1, *one), 2 * CHANNELS, CHANNELS),
}


@pytest.mark.parametrize(("rank", "opset"), [(3, 10), (3, 18), (4, 18)])
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_the_layout_changes_only_at_both_ends(between, rank, opset):
    def recipe(g):
        x = g.Relu(depthwise(g, sequence(g, rank), rank))
        return depthwise(g, g.Relu(between(g, x, [1] * (rank - 3))), rank, dilations=[2, 1][: rank - 2])

    model = checked(recipe, opset=opset).model
    assert {kernel[0] for kernel in kernels(model)} == {1}
    assert sum(operators(model)[name] for name in ("Unsqueeze", "Squeeze", "Transpose", "Reshape")) == 2


@pytest.mark.parametrize(("rank", "length"), [(3, "time"), (4, 2048)])
def test_other_readers_get_the_old_layout(rank, length):
    def recipe(g):
        x = g.Relu(depthwise(g, sequence(g, rank, length), rank, 101))
        y = depthwise(g, g.Add(x, g.Softmax(x, axis=2)), rank, 101)
        return [x, depthwise(g, g.Relu(y), rank, 101)]

    assert kernels(checked(recipe).model) == [(1, 101)] * 3


STAYS = {
    "a short kernel": lambda g: depthwise(g, sequence(g, 3), 3, 3),
    "a short sequence": lambda g: depthwise(g, sequence(g, 3, 16), 3),
    "a dense Conv in 1D": lambda g: g.conv(sequence(g, 3), (9,), CHANNELS, CHANNELS),
    "too few filters for two threads": lambda g: g.conv(sequence(g, 4), (9, 1), CHANNELS, 64),
    "no padding on a width of 1": lambda g: depthwise(g, sequence(g, 4), 4, pads=[0] * 4),
    "a kernel across the width": lambda g: g.conv(sequence(g, 4), (33, 3), CHANNELS, CHANNELS, group=CHANNELS),
}


@pytest.mark.parametrize("recipe", STAYS.values(), ids=STAYS)
def test_a_conv_that_would_not_gain_stays(recipe):
    assert left(checked(recipe)) == "Conv"


@pytest.mark.parametrize("settings", [{"dtype": np.float16}, {"tidy": False}, {"keep": ["conv"]}], ids=str)
def test_it_spares_float16_and_what_the_user_asks(settings):
    assert left(checked(lambda g: depthwise(g, sequence(g, 3), 3, name="conv"), **settings)) == "Conv"


def test_a_batchnorm_that_moves_is_verified_and_reported_as_kept():
    def recipe(g):
        x = g.bn(g.Relu(depthwise(g, sequence(g, 3), 3)), CHANNELS)
        return depthwise(g, x, 3)

    report = bnfold.fold(build(recipe))
    assert report.verification.equivalent and kernels(report.model) == [(1, 51)] * 2
    assert [outcome.action for outcome in report.batchnorms] == ["kept"]
