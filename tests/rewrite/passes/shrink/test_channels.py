"""Channels that are constant or unread."""

import numpy as np
import pytest
from graphs import BN, build, error, folded, left, session, widths
from onnx import TensorProto

import bnfold

HALF, QUARTER, FRONT = np.resize([1.0, 0], 64), np.resize([1.0, 0, 0, 0], 64), np.repeat([1.0, 0], 32)
BELOW = (1 - HALF)[:, None, None]


def masked(g, x, mask=HALF, level=0.0):
    """Where the mask is 0, a channel is `level` times a random number."""
    n = len(mask)
    return g.BatchNormalization(x, mask, g.normal(n) * np.where(mask == 1, 1, level), g.normal(n), g.positive(n))


def image(g):
    return g.input("batch", 6, "height", "width")


def wide(g, x=None, mask=HALF, level=0.0):
    return masked(g, g.conv(x or image(g), outs=len(mask)), mask, level)


def active(g, x=None, **masking):
    return g.Relu(wide(g, x, **masking))


def head(g, x, ins=64, **settings):
    return g.conv(x, ins=ins, **settings)


def middle(g, x, mask=HALF, level=0.0, **settings):
    return masked(g, g.conv(x, ins=64, outs=len(mask), **settings), mask, level)


def excited(g):
    x = active(g)
    gate = g.HardSigmoid(g.pointwise(g.Relu(g.pointwise(g.ReduceMean(x, [2, 3]), ins=64)), outs=64))
    return head(g, g.Mul(gate, x))


def resized_like_the_input(g):
    y = g.Relu(masked(g, g.conv(x := image(g), outs=64, strides=[2, 2])))
    sizes = g.Concat(g.Slice(g.Shape(y), [0], [2]), g.Shape(x, start=2), axis=0)
    return head(g, g.Resize(y, "", "", sizes, mode="linear"))


def halves(g, split):
    first, second = split(active(g))
    return [head(g, first, 32), head(g, g.Tanh(second), 32)]


def tokens(g):
    y = g.Add(g.MatMul(g.input("batch", "time", 6), g.normal(6, 64) * HALF), g.normal(64))
    return g.Add(g.MatMul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), g.normal(64, 6)), g.normal(6))


def dense_block(g):
    """Nothing but the BatchNorm that stays says that channels are dead."""
    y = g.Tanh(g.conv(image(g), outs=64))
    return head(g, g.Tanh(masked(g, y)))


def rounding_error(g):
    x = g.Tanh(wide(g, level=1))
    return g.pointwise(g.Sub(x, g.Cast(g.Cast(x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)), ins=64)


# The widths of the layers that are left, in order.
NARROWED = {
    "zero gamma": ([32, 6], lambda g: head(g, active(g))),
    "decayed gamma": ([32, 6], lambda g: head(g, active(g, mask=HALF + 1e-20))),
    "small gamma behind a bound, far below a relu": (
        [32, 6],
        lambda g: head(g, g.Relu(g.Sub(masked(g, g.Tanh(g.conv(image(g), outs=64)), HALF + 1e-7), BELOW))),
    ),
    "integer exponents": ([32, 6], lambda g: head(g, g.Pow(active(g), g.const(np.full((64, 1, 1), 2), np.int64)))),
    "rounded up to a block": ([32, 6], lambda g: head(g, active(g, mask=np.arange(64) < 17))),
    "all dead": ([16, 6], lambda g: head(g, g.Tanh(wide(g, mask=0 * HALF, level=1)))),
    "constants into a bias": ([16, 6], lambda g: g.pointwise(g.Sigmoid(wide(g, mask=QUARTER, level=1)), ins=64)),
    "constants before padding": ([32, 6], lambda g: head(g, g.Tanh(wide(g, mask=QUARTER, level=1)))),
    "constants before same padding": (
        [32, 6],
        lambda g: head(g, g.Tanh(wide(g, mask=QUARTER, level=1)), strides=[2, 2], auto_pad="SAME_LOWER"),
    ),
    "constants before a transposed conv": (
        [32, 6],
        lambda g: g.ConvTranspose(g.Tanh(wide(g, mask=QUARTER, level=1)), g.normal(64, 6, 3, 3), strides=[2, 2]),
    ),
    "from a transposed conv": (
        [32, 6],
        lambda g: head(g, g.Relu(masked(g, g.ConvTranspose(image(g), g.normal(6, 64, 2, 2), strides=[2, 2])))),
    ),
    "unread": (
        [32, 6],
        lambda g: g.Conv(g.Relu(g.conv(image(g), outs=64)), g.normal(6, 64, 3, 3) * HALF[:, None, None]),
    ),
    "depthwise": ([32, 32, 6], lambda g: head(g, g.Relu(middle(g, g.Relu(g.conv(image(g), outs=64)), group=64)))),
    "depthwise with a multiplier": (
        [32, 64, 6],
        lambda g: head(g, g.Relu(g.conv(active(g), ins=64, outs=128, group=64, bias=False)), 128),
    ),
    "grouped": ([32, 32, 6], lambda g: head(g, g.Relu(middle(g, active(g), group=2)))),
    "grouped, with constants": (
        [32, 64, 6],
        lambda g: head(g, g.Relu(g.conv(g.Tanh(wide(g, mask=QUARTER, level=1)), ins=64, outs=64, group=2))),
    ),
    "whole groups": (
        [32, 32, 6],
        lambda g: head(g, g.Relu(middle(g, g.Relu(g.conv(image(g), outs=64)), FRONT, group=8))),
    ),
    "both sides of a sum": ([32, 32, 6], lambda g: head(g, g.Relu(g.Add(x := active(g), middle(g, x))))),
    "concat": (
        [32, 16, 6],
        lambda g: head(g, g.Concat(active(g, x := image(g)), x, active(g, x, mask=QUARTER), axis=1), 134),
    ),
    "concat along the height": (
        [32, 32, 6],
        lambda g: head(g, g.Concat(active(g, x := image(g)), active(g, x), axis=2)),
    ),
    "split": ([32, 6, 6], lambda g: halves(g, lambda y: g.Split(y, axis=1, num_outputs=2, outputs=2))),
    "slices": ([32, 6, 6], lambda g: halves(g, lambda y: (g.Slice(y, [0], [32], [1]), g.Slice(y, [-32], [99], [1])))),
    "sliced off": ([32, 6], lambda g: head(g, g.Slice(g.Relu(g.conv(image(g), outs=64)), [16], [48], [1]), 32)),
    "squeeze and excite": ([32, 6, 32, 6], excited),
    "silu and pools": (
        [32, 6],
        lambda g: head(g, g.MaxPool(g.Mul(y := wide(g), g.Sigmoid(y)), kernel_shape=[2, 2], pads=[1] * 4)),
    ),
    "prelu": ([32, 6], lambda g: head(g, g.PRelu(wide(g), g.normal(64, 1, 1)))),
    "instance norm": (
        [32, 6],
        lambda g: g.pointwise(g.Tanh(g.InstanceNormalization(wide(g), g.positive(64), g.normal(64))), ins=64),
    ),
    "flatten": ([32, 6], lambda g: g.dense(g.Flatten(active(g, g.image(), level=1)), 64 * 36)),
    "reshape, channels last": (
        [32, 6],
        lambda g: g.dense(g.Reshape(g.Transpose(active(g, g.image()), perm=[0, 2, 3, 1]), [-1, 64 * 36]), 64 * 36),
    ),
    "resize to fixed sizes": (
        [32, 6],
        lambda g: head(g, g.Resize(active(g, g.input(1, 6, 4, 4)), "", "", [1, 64, 7, 7])),
    ),
    "resize to computed sizes": ([32, 6], resized_like_the_input),
    "perceptron": ([32, 6], lambda g: g.dense(g.Relu(masked(g, g.dense(g.input("batch", 6), 6, 64), level=1)), 64)),
    "tokens": ([32, 6], tokens),
    "a batchnorm that stays": ([32, 6], dense_block),
}


def large_feature(g):
    """Half of the units read only the feature that is a billion times as large as the others."""
    weight = np.where(HALF[:, None], g.normal(64, 6) * [0, 1, 1, 1, 1, 1], g.normal(64, 6) * [1e-9, 0, 0, 0, 0, 0])
    x = g.Abs(g.Mul(g.input("batch", 6), [1e9, 1.0, 1, 1, 1, 1]))
    return g.dense(g.Tanh(g.Gemm(g.Floor(x), weight, g.normal(64), transB=1)), 64)


def shared(g):
    weight = g.const(g.normal(64, 6, 3, 3) * HALF[:, None, None, None])
    return [head(g, g.Relu(g.Conv(image(g), weight))) for _ in range(2)]


WHOLE = {
    "an output": active,
    "a softmax": lambda g: head(g, g.Softmax(wide(g), axis=1)),
    "a mean over channels": lambda g: g.ReduceMean(active(g), [1]),
    "one side of a sum": lambda g: head(g, g.Relu(g.Add(active(g, x := image(g)), active(g, x, mask=1 - HALF)))),
    "added to an input": lambda g: head(g, g.Add(g.input(1, 64, 6, 6), active(g, g.input(1, 6, 6, 6)))),
    "made up for": lambda g: g.Conv(active(g, mask=HALF + 1e-9), g.normal(6, 64, 1, 1) / (HALF + 1e-9)[:, None, None]),
    "a large feature": large_feature,
    "a relu that larger inputs would fire": lambda g: head(g, g.Relu(g.Sub(wide(g, mask=HALF + 1e-5), 1e-3))),
    "a relu that huge inputs would fire": lambda g: head(g, g.Relu(g.Sub(wide(g, mask=HALF + 1e-7), BELOW))),
    "decayed, but made up for": lambda g: g.Conv(
        active(g, mask=HALF + 1e-20), g.normal(6, 64, 1, 1) / (HALF + 1e-20)[:, None, None]
    ),
    "the mask of a dropout": lambda g: [head(g, (both := g.Dropout(active(g), outputs=2))[0]), g.Cast(both[1], to=1)],
    "too few to gain a block": lambda g: head(g, active(g, mask=np.arange(64) < 49)),
    "constants before a padded depthwise": lambda g: g.pointwise(
        g.Relu(g.conv(g.Tanh(wide(g, level=1)), ins=64, outs=64, group=64)), ins=64
    ),
    "constants in a pool that counts its padding": lambda g: g.pointwise(
        g.Tanh(g.AveragePool(g.Tanh(wide(g, level=1)), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)), ins=64
    ),
    "constants times a gate": lambda g: head(g, g.Mul(wide(g, x := image(g), level=1), g.Sigmoid(g.conv(x, outs=1)))),
    "a shuffle": lambda g: head(
        g,
        g.Reshape(
            g.Transpose(g.Reshape(active(g, g.image()), [-1, 2, 32, 6, 6]), perm=[0, 2, 1, 3, 4]), [-1, 64, 6, 6]
        ),
    ),
    "beyond the pole of a division": lambda g: g.pointwise(
        g.Clip(g.Div(g.Add(g.Sigmoid(wide(g, g.image())), 1.0), [-1, -0.01, 1, 1, 1, 1.0]), -9.0, -3.0), ins=64
    ),
    "beyond the pole of a power": lambda g: g.pointwise(
        g.Clip(g.Pow(g.Tanh(wide(g, mask=np.arange(64) < 63, level=1)), -1.0), -9.0, -2.0), ins=64
    ),
    "a zero that copies their number": lambda g: g.MatMul(
        g.Transpose(g.Reshape(active(g, g.input(1, 6, 64, 1)), [64, 0])), g.normal(64, 6)
    ),
    "a zero that stands for their number": lambda g: g.MatMul(
        g.Transpose(g.Reshape(active(g, g.input(1, 6, 64, 1)), [1, 1, 0, 64]), perm=[0, 1, 3, 2]), g.normal(64, 6)
    ),
    "their number is an output": lambda g: [head(g, y := active(g)), g.Shape(y)],
    "shared weights": shared,
}


@pytest.mark.parametrize(("expected", "recipe"), NARROWED.values(), ids=NARROWED)
def test_narrowed(expected, recipe):
    report = folded(recipe)
    assert widths(report.model) == expected
    assert report.after.multiplications < report.before.multiplications


@pytest.mark.parametrize("recipe", WHOLE.values(), ids=WHOLE)
def test_stays_whole(recipe):
    assert folded(recipe).channels_removed == 0


def test_the_report_and_the_ways_to_turn_it_off():
    def recipe(g):
        return head(g, g.Relu(wide(g, g.input(1, 6, 5, 5)), name="relu"))

    report = bnfold.fold(build(recipe))
    assert report.verification.equivalent and not report.notes and report.channels_removed == 32
    assert (report.before.multiplications, report.after.multiplications) == (2 * 25 * 64 * 54, 2 * 25 * 32 * 54)
    assert report.after.parameters == 2 * 32 * 54 + 32 + 6
    for option in ({"shrink": False}, {"adjacent_only": True}, {"keep": "relu"}):
        assert widths(folded(recipe, **option).model) == [64, 6]


def test_a_constant_channel_is_rounded_by_a_cast():
    model = build(rounding_error)
    report = bnfold.fold(model, verify=False, skip="batchnorm")
    feeds = {"x0": np.zeros((1, 6, 2, 2), np.float32)}
    np.testing.assert_allclose(*(session(each).run(None, feeds)[0] for each in (report.model, model)), atol=2e-6)
    assert report.channels_removed == 32


def test_a_split_into_one_part():
    assert widths(folded(lambda g: head(g, g.Split(active(g), [64], axis=1)), tidy=False).model) == [32, 6]


def test_float16_and_an_old_split():
    assert widths(folded(NARROWED["constants before padding"][1], dtype=np.float16).model) == [32, 6]
    report = folded(lambda g: halves(g, lambda y: g.Split(y, axis=1, outputs=2)), opset=11)
    assert widths(report.model) == [32, 6, 6]


def test_a_batchnorm_that_stays_is_narrowed_too():
    assert left(folded(dense_block)) == f"{BN} Conv Conv Tanh Tanh"


@pytest.mark.parametrize(("size", "expected"), [(32, [32, 64]), (4, [64])])
def test_a_large_layer_skips_constant_filters_whose_channels_must_stay(size, expected):
    model = build(lambda g: g.Add(x := g.input(1, 64, size, size), middle(g, x, level=1)))
    result = bnfold.fold(model, merge=False).model
    assert widths(result) == expected and error(model, result) < 2e-5


def readings_of_16_bits(g):
    """Each Relu bends somewhere inside the range of the data, and one filter is zero."""
    weights = g.normal(64, 6) * (np.arange(64) > 0)[:, None]
    bias = -(weights * g.rng.uniform(0, 65535, (64, 6))).sum(axis=1)
    return g.dense(g.Relu(g.Gemm(g.input("batch", 6), weights, bias, transB=1)), 64)


def tiny_beside_ordinary(g):
    tiny = g.MatMul(g.input("batch", 6), g.normal(6, 32) * 1e9 * (np.arange(32) > 0))
    return g.dense(g.Concat(g.Relu(tiny), g.Relu(g.dense(g.input("batch", 6), 6, 32)), axis=1), 64)


def saturated_at_usual_sizes(g):
    weights = g.normal(64, 6) * np.where(HALF, 1, 1e-6)[:, None]
    return g.dense(g.Tanh(g.Gemm(g.input("batch", 6), weights, 12 * (1 - HALF), transB=1)), 64)


def dip_between_the_bounds(g):
    """HardSwish is 0 at both ends of the range from -3 to 0, but not between them."""
    y = g.Clip(g.dense(g.input("batch", 6), 6, 64), -3.0, 0.0)
    return g.dense(g.HardSwish(g.Mul(y, np.arange(64.0) > 0)), 64)


@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [
        (readings_of_16_bits, [65535]),
        (tiny_beside_ordinary, [1e-9, 1]),
        (saturated_at_usual_sizes, [1e8]),
        (dip_between_the_bounds, [1]),
    ],
)
def test_no_size_is_assumed_for_the_inputs(recipe, sizes):
    model, rng = build(recipe), np.random.default_rng(0)
    feeds = {f"x{i}": (size * rng.random((100, 6))).astype(np.float32) for i, size in enumerate(sizes)}
    want, got = (session(each).run(None, feeds)[0] for each in (model, bnfold.fold(model, verify=False).model))
    assert np.abs(got - want).max() < 1e-4 * np.abs(want).max()
