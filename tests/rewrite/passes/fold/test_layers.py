"""A BatchNorm straight after a linear layer."""

import numpy as np
import pytest
from graphs import BN, MIXED, build, conv_bn, error, folded, left

import bnfold

FOLDS = {
    "conv": ("Conv", lambda g: g.bn(g.conv(g.image()))),
    "no bias": ("Conv", lambda g: g.bn(g.conv(g.image(), bias=False), gamma=[1, 0, -2])),
    "empty bias slot": ("Conv", lambda g: g.bn(g.Conv(g.image(), g.normal(6, 6, 1, 1), ""))),
    "1d": ("Conv", lambda g: g.bn(g.conv(g.input("batch", 6, "time"), [3]))),
    "3d": ("Conv", lambda g: g.bn(g.conv(g.input(1, 6, 3, 3, 3), [3, 3, 3]))),
    "groups": ("Conv", lambda g: g.bn(g.conv(g.image(), outs=9, group=3, strides=[2, 1]), 9)),
    "epsilon": ("Conv", lambda g: g.bn(g.conv(g.image()), epsilon=0.7)),
    "zero variance": ("Conv", lambda g: g.bn(g.conv(g.image()), variance=0)),
    "two in a row": ("Conv", lambda g: g.bn(g.bn(g.conv(g.image())))),
    "transposed": (
        "ConvTranspose",
        lambda g: g.bn(g.ConvTranspose(g.image(), g.normal(6, 2, 3, 3), group=3, strides=[2, 2])),
    ),
    "gemm": ("Gemm", lambda g: g.bn(g.dense(g.input("batch", 6)))),
    "gemm settings": (
        "Gemm",
        lambda g: g.bn(g.Gemm(g.input(6, 6), g.normal(6, 6), g.normal(1, 6), alpha=0.3, beta=-2.0, transA=1)),
    ),
    "gemm ignoring its bias": ("Gemm", lambda g: g.bn(g.Gemm(g.input(2, 6), g.normal(6, 6), g.normal(), beta=0.0))),
    "matmul": ("Gemm", lambda g: g.bn(g.MatMul(g.input("batch", 6), g.normal(6, 6)))),
    "matmul and add": ("Gemm", lambda g: g.bn(g.Add(g.normal(6), g.MatMul(g.input("batch", 6), g.normal(6, 6))))),
    "weight behind transpose": ("Gemm", lambda g: g.bn(g.MatMul(g.input(2, 6), g.Transpose(g.normal(6, 6))))),
    "weight behind cast": (
        "Cast Conv Mul",
        lambda g: g.bn(g.Conv(g.image(), g.Cast(g.const(g.normal(6, 6, 3, 3), np.float16), to=1))),
    ),
    "weight of one number": ("Conv Expand Mul", lambda g: g.bn(g.Conv(g.image(), g.Expand(0.5, [6, 6, 3, 3])))),
    "bias made like the input": (
        "Conv Conv",
        lambda g: g.bn(g.Conv(x := g.conv(g.image()), g.normal(6, 6, 1, 1), g.Expand(g.CastLike(0.0, x), [6]))),
    ),
    "gamma from constant of shape": (
        "Conv",
        lambda g: g.BatchNormalization(g.conv(g.image()), g.Add(g.ConstantOfShape([6]), 2.0), *[g.positive(6)] * 3),
    ),
}


@pytest.mark.parametrize(("remains", "recipe"), FOLDS.values(), ids=FOLDS)
def test_folds(remains, recipe):
    assert left(folded(recipe, shrink=False)) == remains


def recurrent(g, kind, gates, bias=True, directions=1, weights=None, **attributes):
    steps = g.Transpose(g.bn(g.input("batch", 6, "time"), gamma=MIXED), perm=[2, 0, 1])
    weights = [weights or g.normal(directions, 4 * gates, 6), g.normal(directions, 4 * gates, 4)]
    weights += [g.normal(directions, 8 * gates)] * bias
    direction = "bidirectional" if directions == 2 else "forward"
    return getattr(g, kind)(steps, *weights, hidden_size=4, direction=direction, **attributes)


def last_state_only(g):
    recurrent(g, "GRU", 3, outputs=2)
    g.nodes[-1].output[0] = ""
    return g.nodes[-1].output[1]


def on_the_left(g, x):
    return g.MatMul(g.normal(6, 6), x)


PROJECTIONS = {
    "lstm": ("LSTM Transpose", lambda g: recurrent(g, "LSTM", 4, directions=2)),
    "gru": ("GRU Transpose", lambda g: recurrent(g, "GRU", 3, linear_before_reset=1)),
    "rnn without a bias": ("RNN Transpose", lambda g: recurrent(g, "RNN", 1, bias=False)),
    "last state only": ("GRU Transpose", last_state_only),
    "narrow recurrent weights": (
        "Cast Mul RNN Transpose",
        lambda g: recurrent(g, "RNN", 1, directions=2, weights=g.Cast(g.const(g.normal(2, 4, 6), np.float16), to=1)),
    ),
    "after a left weight": ("Add MatMul", lambda g: g.bn(on_the_left(g, g.input("batch", 6, 6)))),
    "before a left weight": ("Add MatMul", lambda g: on_the_left(g, g.bn(g.input("batch", 6, 6)))),
    "around a left weight and its bias": (
        "Add MatMul",
        lambda g: g.bn(g.Add(on_the_left(g, g.bn(g.input("batch", 6, 6))), g.normal(6, 1))),
    ),
    "columns after a left weight": (f"{BN} MatMul", lambda g: g.bn(on_the_left(g, g.input(6, 6)))),
}


@pytest.mark.parametrize(("remains", "recipe"), PROJECTIONS.values(), ids=PROJECTIONS)
def test_recurrent_layers_and_weights_on_the_left(remains, recipe):
    assert left(folded(recipe)) == remains


def test_spatial_zero_with_statistics_for_each_channel_folds():
    """onnxruntime refuses what MXNet writes, so the truth is the same model without the attribute."""
    meant, written = (build(lambda g, a=a: g.bn(g.conv(g.image()), **a), opset=7) for a in ({}, {"spatial": 0}))
    for opset in (None, 13):
        report = bnfold.fold(written, verify=False, opset=opset)
        assert left(report) == "Conv" and error(meant, report.model) < 2e-5


def training(g):
    y = g.bn(g.conv(g.image()), training_mode=1)
    g.nodes[-1].output.extend(["mean", "variance"])
    return y


STAYS = {
    "training mode": training,
    "a gamma that is an input": lambda g: g.BatchNormalization(g.conv(g.image()), g.input(6), *[g.positive(6)] * 3),
    "weights that are not constant": lambda g: g.bn(g.Conv(g.image(), g.input(6, 6, 1, 1))),
    "not one number for each channel": lambda g: g.bn(g.Gemm(g.input(6, 6), g.normal(6, 6), g.normal(6, 1))),
    "channels on another axis": lambda g: g.bn(g.MatMul(g.input(2, 6, 6), g.normal(6, 6))),
    "an output of its graph": lambda g: [y := g.conv(g.image()), g.bn(y)],
    "Sigmoid 'other'": lambda g: [g.Sigmoid(y := g.conv(g.image()), name="other"), g.bn(y)],
}


@pytest.mark.parametrize(("reason", "recipe"), STAYS.items(), ids=STAYS)
def test_stays_with_the_reason(reason, recipe):
    (kept,) = folded(recipe).kept
    assert reason in kept.detail


@pytest.mark.parametrize(("variance", "reason"), [([1, -1], "negative variance"), ([1, np.nan], "NaN")])
def test_broken_statistics_keep_only_that_batchnorm(variance, reason):
    model = build(lambda g: g.bn(g.conv(g.Tanh(g.bn(g.conv(g.image())))), variance=variance, name="broken"))
    report = bnfold.fold(model)
    assert [(kept.name, reason in kept.detail) for kept in report.kept] == [("broken", True)]


def test_statistics_for_each_position_stay():
    report = folded(lambda g: g.BatchNormalization(g.conv(g.image()), *[g.positive(6, 6, 6)] * 4, spatial=0), opset=7)
    assert "spatial=0" in report.kept[0].detail


@pytest.mark.parametrize("opset", [7, 9, 11, 15, 21])
def test_opsets(opset):
    assert left(folded(lambda g: g.bn(g.MatMul(g.input(2, 6), g.normal(6, 6))), opset=opset)) == "Gemm"


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_types(dtype):
    assert left(folded(lambda g: g.bn(g.dense(g.input("batch", 6)), gamma=MIXED), dtype=dtype)) == "Gemm"


def test_a_shared_weight_is_left_to_its_other_readers():
    def recipe(g):
        x, weight = g.image(), g.const(g.normal(6, 6, 1, 1))
        return [g.bn(g.Conv(x, weight)), g.bn(g.Conv(x, weight)), g.Conv(x, weight)]

    assert left(folded(recipe)) == "Conv Conv Conv"


def test_keep_spares_by_name():
    assert left(folded(conv_bn, keep="b*")) == f"{BN} Conv Relu"
    assert "Conv 'conv' is spared by --keep" in folded(conv_bn, keep=["conv"]).kept[0].detail
    assert folded(conv_bn, keep=["typo"]).notes == ("--keep 'typo' matches no node",)


def test_batchnorms_that_feed_nothing_are_counted_right():
    def recipe(g):
        g.bn(g.Tanh(g.bn(x := g.image())))
        return g.Abs(x)

    report = folded(recipe)
    assert (left(report), report.after.batchnorms) == ("Abs", 0)
