"""After onnxruntime's quantizer, a folded model is about as accurate as the original."""

from itertools import groupby

import numpy as np
import onnx
import pytest
from graphs import BN, build, operators, session
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

import bnfold
from bnfold.rewrite.policy.int8 import Int8Budget

X = np.random.default_rng(1).standard_normal((512, 16), np.float32)
SIZES = np.logspace(-1, 1.5, 16, dtype=np.float32)


class Samples(CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x0": x}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture
def decibels(tmp_path):
    """Signal to noise, static and dynamic, per tensor and per channel."""

    def measure(model, x):
        source, target, noises = tmp_path / "float.onnx", tmp_path / "int8.onnx", []
        onnx.save(model, source)
        (want,) = session(model).run(None, {"x0": x})
        for per_channel in (False, True):
            quantize_dynamic(source, target, per_channel=per_channel, weight_type=QuantType.QUInt8)
            noises.append(session(target).run(None, {"x0": x})[0] - want)
            quantize_static(source, target, Samples(x), per_channel=per_channel)
            noises.append(session(target).run(None, {"x0": x})[0] - want)
        return 10 * np.log10(np.mean(want**2) / np.mean(np.square(noises), axis=(1, 2)))

    return measure


def fitted(g, x, values):
    channels = values.shape[1]
    return g.BatchNormalization(x, g.positive(channels), g.normal(channels), values.mean(0), values.var(0), name="bn")


def hidden(bias=0.0, sizes=1.0):
    """Gemm, Relu, BatchNorm and Gemm, with the true statistics of X."""

    def recipe(g):
        weights, biases = g.normal(16, 64) * sizes, np.r_[bias, np.zeros(63)]
        y = g.Relu(g.Gemm(g.input("batch", 16), weights, biases))
        return g.dense(fitted(g, y, np.maximum(X @ weights + biases, 0)), 64, 32)

    return recipe


def on_features(normalize):
    return lambda g: g.dense(g.Relu(g.dense(normalize(g, g.input("batch", 16)), 16, 64)), 64, 32)


HARMFUL = {
    "a unit that never fires": (hidden(bias=-20), X),
    "features of all sizes": (on_features(lambda g, x: fitted(g, x, X * SIZES)), X * SIZES),
    "the same as arithmetic": (on_features(lambda g, x: g.Div(x, SIZES)), X * SIZES),
    "a layer scale with one loud channel": (
        lambda g: g.Tanh(g.Mul(g.dense(g.input("batch", 16), 16, 64), np.r_[30, np.ones(63)] / 8)),
        X,
    ),
    "features far from zero": (on_features(lambda g, x: fitted(g, x, X + 30)), X + 30),
}


@pytest.mark.parametrize(("recipe", "x"), HARMFUL.values(), ids=HARMFUL)
def test_a_noisy_fold_is_made_only_for_floats(recipe, x, decibels):
    model = build(recipe)
    original = decibels(model, x)
    for options in ({}, {"adjacent_only": True}):
        report = bnfold.fold(model, **options)
        assert (decibels(report.model, x) > original - 3).all()
        assert all("--float-only" in kept.advice and "dB more noise" in kept.detail for kept in report.kept)
    unguarded = bnfold.fold(model, float_only=True).model
    assert operators(unguarded).keys() <= {"Gemm", "Relu", "Tanh"}
    assert (decibels(unguarded, x) < original - 6).any()


@pytest.mark.parametrize("sizes", [1.0, np.geomspace(0.1, 1, 64)], ids=["alike", "unlike"])
def test_a_harmless_placement_is_found(sizes, decibels):
    model = build(hidden(sizes=sizes))
    result = bnfold.fold(model).model
    assert not operators(result)[BN]
    assert (decibels(result, X) > decibels(model, X) - 3).all()


def test_a_batchnorm_straight_after_its_layer_is_never_held_back():
    def tokens(g):
        y = g.Add(g.MatMul(g.input(2, 6, 6), g.normal(6, 6)), g.normal(6))
        return g.bn(g.Transpose(y, perm=[0, 2, 1]), variance=[0, 1, 100])

    assert not bnfold.inspect(build(tokens)).kept
    assert not bnfold.inspect(build(lambda g: g.bn(g.conv(g.image()), variance=[0, 1, 100]))).kept


def test_a_noisy_fold_is_not_weighed_again_when_a_neighbor_folds(monkeypatch):
    weighed, noise_of = [], Int8Budget.noise_of
    monkeypatch.setattr(Int8Budget, "noise_of", lambda *args: weighed.append(args[2]) or noise_of(*args))

    def recipe(g):
        parts = fitted(g, g.input("batch", 16), X * SIZES), g.bn(g.dense(g.input("batch", 16), 16, 16), 16)
        return g.dense(g.Concat(*parts, axis=1), 32, 16)

    report = bnfold.inspect(build(recipe))
    assert [kept.name for kept in report.kept] == ["bn"]
    assert [node.name == "bn" for node, _ in groupby(weighed)] == [True, False]


def test_a_noisy_fold_is_weighed_again_once_its_layer_is_joined_to_the_next():
    def recipe(g):
        y = fitted(g, g.input("batch", 16), X * SIZES)
        return g.dense(g.dense(g.Concat(y, y, axis=1), 32, 64), 64, 4)

    last = build(recipe).graph.output[0].name
    report = bnfold.fold(build(recipe))
    assert operators(report.model)["Gemm"] == 1 and last in report.kept[0].detail


def test_require_all_makes_a_noisy_fold_and_says_so():
    (note,) = bnfold.fold(build(hidden(bias=-20)), require_all=True).notes
    assert note.startswith("--require-all folded BatchNormalization 'bn'") and "int8" in note
    assert not bnfold.fold(build(hidden()), require_all=True).notes
    assert not bnfold.fold(build(hidden(bias=-20)), require_all=True, float_only=True).notes


def test_a_merged_layer_shares_its_large_weights_with_the_next(decibels):
    def recipe(g):
        x, loud = g.input("batch", 16), np.r_[12.0, np.ones(15)]
        block = g.Add(g.dense(x, 16, 16), g.bn(x, 16, gamma=loud))
        return g.Gemm(g.Relu(block), g.normal(16, 32) / loud[:, None])

    model = build(recipe)
    equalized, plain = (bnfold.fold(model, float_only=choice) for choice in (False, True))
    assert equalized.layers_merged == 1 and equalized.verification.equivalent
    assert (decibels(equalized.model, X) > decibels(plain.model, X) + 3).all()


def test_a_merged_layer_is_equalized_after_losing_channels(decibels):
    def recipe(g):
        x, alive, loud = g.input("batch", 16), np.arange(32) < 16, np.r_[12.0, np.ones(31)]
        branches = (g.Gemm(x, g.normal(16, 32) * alive * loud) for _ in range(2))
        return g.Gemm(g.Relu(g.Add(*branches)), g.normal(32, 32) / loud[:, None])

    equalized, plain = (bnfold.fold(build(recipe), float_only=choice) for choice in (False, True))
    assert (equalized.layers_merged, equalized.channels_removed) == (1, 16)
    assert (decibels(equalized.model, X) > decibels(plain.model, X) + 3).all()
