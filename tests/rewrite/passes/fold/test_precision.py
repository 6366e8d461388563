"""The limits of each number type, quantized weights included."""

import numpy as np
import pytest
from graphs import BN, MIXED, build, folded, left, operators, session
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import bnfold


def weights(report):
    return [numpy_helper.to_array(tensor) for tensor in report.model.graph.initializer]


def test_no_subnormal_weight_is_written():
    for array in weights(folded(lambda g: g.bn(g.conv(g.image()), gamma=[1, 2e-38]))):
        assert not ((array != 0) & (np.abs(array) < np.finfo(np.float32).tiny)).any()


def test_weights_are_rounded_once():
    model = build(lambda g: g.Div(g.Mul(g.Mul(g.conv(g.image(), bias=False), 1.1), 3.3), 0.7))
    weight, a, b, c = (numpy_helper.to_array(tensor).astype(np.float64) for tensor in model.graph.initializer)
    np.testing.assert_array_equal(weights(bnfold.fold(model))[0], (weight * (a * b / c)).astype(np.float32))


FLOAT16_TRAPS = {
    "overflow float16": lambda g: g.bn(
        g.Conv(g.Tanh(g.Tanh(g.image())), np.full((6, 6, 1, 1), 300.0) * np.eye(6)[..., None, None]),
        gamma=1.0,
        variance=0,
    ),
    "underflow float16": lambda g: g.BatchNormalization(
        g.Conv(g.image(), g.normal(6, 6, 1, 1) * 1e-3), np.full(6, 1e-3), np.zeros(6), np.zeros(6), np.ones(6)
    ),
    "too much for float16": lambda g: g.bn(g.MaxPool(g.conv(g.image()), kernel_shape=[2, 2]), variance=1e-4),
}


@pytest.mark.parametrize(("reason", "recipe"), FLOAT16_TRAPS.items(), ids=FLOAT16_TRAPS)
def test_float16_keeps_what_would_not_fit(reason, recipe):
    (kept,) = bnfold.inspect(build(recipe, dtype=np.float16)).kept
    assert reason in kept.detail


def test_a_rescaled_float16_tensor_that_would_overflow_is_noticed():
    """The pool brings the numbers back into range, and a CPU computes what lies between in float32."""

    def recipe(g):
        large = g.Conv(g.input(1, 1, 64, 64), np.full((6, 1, 1, 1), 4000.0))
        return g.bn(g.GlobalAveragePool(large), gamma=10.0, variance=1.0)

    (kept,) = bnfold.fold(build(recipe, dtype=np.float16), shrink=False).kept
    assert "failed its check" in kept.detail


def halves(*shape, size=1.0, mean=0.0):
    return np.random.default_rng(0).normal(mean, size, shape).astype(np.float16)


HALF_RANGES = {
    "weights for loud audio": (
        lambda g: g.Conv(g.Div(g.input(1, 6, 64), 32768.0), g.normal(6, 6, 9) / 80, g.positive(6) / 20),
        halves(1, 6, 64, size=8000),
    ),
    "a sum of pixels": (
        lambda g: g.dense(g.ReduceSum(g.Div(g.input(1, 6, 32, 32), 255.0), [2, 3], keepdims=0)),
        halves(1, 6, 32, 32, size=30, mean=128),
    ),
    "a square of small numbers": (
        lambda g: g.dense(g.Mul(y := g.Mul(g.input(2, 6), 200.0), y)),
        halves(2, 6, size=2e-4),
    ),
    "two gains that each pass": (
        lambda g: g.Mul(g.ReduceMean(g.Mul(g.Relu(g.Gemm(g.input(1, 6), -np.eye(6))), 12.0), [0]), 12.0),
        np.float16([[-1, 2000] * 3]),
    ),
}


@pytest.mark.parametrize(("recipe", "x"), HALF_RANGES.values(), ids=HALF_RANGES)
def test_float16_stays_in_range_for_the_inputs_that_a_model_implies(recipe, x):
    """onnx's own evaluator really computes in float16, as accelerators do."""
    model = build(recipe, dtype=np.float16)
    result = bnfold.fold(model, verify=False, float_only=True, shrink=False).model
    evaluator = ReferenceEvaluator(result)
    tensors = evaluator.run(None, {"x0": x}, intermediate=True)
    (want,) = ReferenceEvaluator(model).run(None, {"x0": x})
    assert all(np.isfinite(tensor).all() for tensor in tensors.values() if tensor is not None)
    np.testing.assert_allclose(tensors[evaluator.output_names[0]], want, atol=4e-3 * np.abs(want).max())


def test_mixed_precision_is_judged_by_its_coarser_type():
    def recipe(g):
        half = g.Conv(g.Cast(g.image(), to=TensorProto.FLOAT16), g.const(g.normal(6, 6, 3, 3), np.float16))
        return g.bn(g.Cast(half, to=TensorProto.FLOAT))

    report = bnfold.fold(build(recipe))
    assert (left(report), report.verification.worst.tolerance) == ("Cast Cast Conv", 1e-2)


def off_centre(g, x):
    return g.BatchNormalization(x, np.ones(6), np.zeros(6), np.full(6, 300.0), np.full(6, 1e-3))


LOSSY = {
    "a large mean before a layer": lambda g: g.dense(off_centre(g, g.input(2, 6))),
    "the same as arithmetic": lambda g: g.dense(g.Div(g.Sub(g.input(2, 6), 300.0), 0.03)),
    "a small result that only the next map shows": lambda g: g.Div(
        g.MatMul(g.Sub(g.input(2, 6), 300.0), g.normal(6, 6) / 9), 0.03
    ),
    "or the next BatchNorm": lambda g: g.BatchNormalization(
        g.MatMul(g.Sub(g.input(2, 6), 300.0), g.normal(6, 6) / 9), np.ones(6), *np.zeros((2, 6)), np.full(6, 1e-5)
    ),
    "a narrowing cast": lambda g: g.Gemm(
        g.Cast(g.bn(g.input(2, 6), variance=1e6), to=TensorProto.FLOAT16), g.const(g.normal(6, 6), np.float16)
    ),
}


@pytest.mark.parametrize("recipe", LOSSY.values(), ids=LOSSY)
def test_data_far_from_zero_keeps_its_digits(recipe):
    """Random inputs around zero cannot show this, so it must be bounded beforehand."""
    model = build(recipe)
    x = np.random.default_rng(0).normal(*((0, 3e4) if "Cast" in operators(model) else (300, 0.03)), (2, 6))
    x[0, 0] *= 1 if x.min() > 0 else 100
    result = bnfold.fold(model, verify=False, float_only=True).model
    (want,), (got,) = (session(each).run(None, {"x0": np.float32(x)}) for each in (model, result))
    np.testing.assert_allclose(got, want, atol=2e-5 * np.abs(want).max())


def test_one_loud_channel_does_not_loosen_the_bound_for_the_rest():
    def recipe(g):
        y = g.conv(g.image())
        return [g.Tanh(g.bn(y, gamma=[1] + [1e-3] * 5, variance=[1e6] + [1] * 5)), g.pointwise(y)]

    assert "undo a shift" in folded(recipe).kept[0].detail


def quantized_conv(g, x, per_channel=True, bias=()):
    integers = g.const(g.rng.integers(-127, 128, (6, 6, 3, 3)), np.int8)
    shape = (6,) * per_channel
    return g.Conv(
        x, g.DequantizeLinear(integers, g.positive(*shape) / 100, g.const(np.zeros(shape), np.int8), axis=0), *bias
    )


def fake_quantized(g, x):
    zero = g.const(0, np.int8)
    return g.DequantizeLinear(g.QuantizeLinear(x, 0.05, zero), 0.05, zero)


def test_a_scale_goes_into_per_channel_scales():
    report = folded(lambda g: g.bn(quantized_conv(g, g.image())))
    original = build(lambda g: g.bn(quantized_conv(g, g.image())))
    assert left(report) == "Conv DequantizeLinear"
    assert original.graph.initializer[0] in report.model.graph.initializer


def test_two_scales_go_into_one_quantizer():
    assert left(folded(lambda g: g.bn(g.bn(quantized_conv(g, g.image()))))) == "Conv DequantizeLinear"


QUANTIZED_TRAPS = {
    "without a scale for each": lambda g: g.bn(quantized_conv(g, g.image(), per_channel=False)),
    "must stay positive": lambda g: g.bn(quantized_conv(g, g.image()), gamma=MIXED),
    "bias that is quantized": lambda g: g.bn(
        quantized_conv(g, g.image(), bias=[g.DequantizeLinear(g.const(range(6), np.int32), 0.1)])
    ),
    "a scale on their inputs": lambda g: quantized_conv(g, g.bn(g.image())),
    "quantized at run time": lambda g: g.bn(g.Conv(g.image(), fake_quantized(g, g.normal(6, 6, 1, 1)))),
    "a quantized gamma": lambda g: g.BatchNormalization(
        g.conv(g.image()), fake_quantized(g, g.positive(6)), *[g.positive(6)] * 3
    ),
    "quantizes an activation": lambda g: g.bn(fake_quantized(g, g.conv(g.image()))),
}


@pytest.mark.parametrize(("reason", "recipe"), QUANTIZED_TRAPS.items(), ids=QUANTIZED_TRAPS)
def test_quantized_graphs_keep_what_is_not_exact(reason, recipe):
    (kept,) = folded(recipe).kept
    assert reason in kept.detail


def test_rounding_that_flips_a_quantizer_raises_no_alarm():
    def recipe(g):
        x = g.input(1, 6, 160, 160)
        for _ in range(4):
            x = fake_quantized(g, g.Tanh(g.bn(quantized_conv(g, x))))
        return x

    model = build(recipe)
    report = bnfold.fold(model)
    assert operators(report.model)[BN] == 0
    reports = [bnfold.verify(model, report.model, seed=seed) for seed in range(3)]
    assert all(reports) and any("amplifies rounding" in (each.reason or "") for each in reports)
