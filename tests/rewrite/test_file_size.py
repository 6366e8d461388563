"""Only the removal of a BatchNorm may make a file larger."""

import numpy as np
import pytest
from graphs import MIXED, folded, left, operators
from onnx import TensorProto

WIDTH = 32


def image(g):
    return g.input("batch", WIDTH, 5, 5)


def int8(g, shape=(WIDTH, WIDTH, 3, 3), scales=(WIDTH, 1, 1, 1)):
    integers = g.const(g.rng.integers(-127, 128, shape), np.int8)
    return g.Mul(g.Cast(integers, to=TensorProto.FLOAT), g.positive(*scales) / 1000)


def float16(g):
    return g.Cast(g.const(g.normal(WIDTH, WIDTH, 3, 3), np.float16), to=TensorProto.FLOAT)


def norm(g, x):
    return g.bn(x, WIDTH, gamma=MIXED)


NARROW = {
    "a scale for each channel": lambda g: norm(g, g.Conv(image(g), int8(g))),
    "one scale": lambda g: norm(g, g.Conv(image(g), int8(g, scales=()))),
    "no scale": lambda g: norm(g, g.Conv(image(g), float16(g))),
    "two folds": lambda g: norm(g, norm(g, g.Conv(image(g), int8(g)))),
    "forward": lambda g: g.Conv(norm(g, g.Tanh(image(g))), int8(g)),
    "transposed": lambda g: norm(g, g.ConvTranspose(image(g), int8(g, scales=(1, WIDTH, 1, 1)))),
    "depthwise": lambda g: norm(g, g.Conv(norm(g, image(g)), int8(g, (WIDTH, 1, 3, 3)), group=WIDTH)),
    "a matrix": lambda g: norm(g, g.MatMul(g.input(2, WIDTH), int8(g, (WIDTH, WIDTH), (WIDTH,)))),
    "branches": lambda g: g.Add(norm(g, g.Conv(x := image(g), int8(g))), norm(g, g.Conv(x, float16(g)))),
}


@pytest.mark.parametrize("recipe", NARROW.values(), ids=NARROW)
def test_narrow_weights_take_a_batchnorm_into_their_scale(recipe):
    report = folded(recipe)
    assert not report.kept and report.after.bytes <= report.before.bytes


@pytest.mark.parametrize("options", [{}, {"tidy": False}, {"adjacent_only": True}], ids=str)
@pytest.mark.parametrize("weights", [int8, float16])
def test_narrow_weights_are_expanded_on_request(weights, options):
    report = folded(lambda g: norm(g, g.Conv(image(g), weights(g))), expand_weights=True, **options)
    assert left(report) == "Conv" and report.after.bytes > 4 * WIDTH * WIDTH * 9


def test_expanded_weights_merge_like_any_others():
    assert operators(folded(NARROW["branches"]).model)["Conv"] == 2
    assert left(folded(NARROW["branches"], expand_weights=True)) == "Conv"


def test_quantized_weights_are_not_expanded():
    def recipe(g):
        integers = g.const(g.rng.integers(-127, 128, (WIDTH, WIDTH, 1, 1)), np.int8)
        return g.Conv(image(g), g.DequantizeLinear(integers, 0.01))

    assert left(folded(recipe, expand_weights=True)) == "Conv DequantizeLinear"


def twice(after):
    def recipe(g):
        x, weights = image(g), g.const(g.normal(WIDTH, WIDTH, 1, 1))
        return g.Tanh(after(g, g.Conv(x, weights))), g.Conv(g.Tanh(x), weights)

    return recipe


def test_a_constant_is_not_worth_a_copy_of_shared_weights():
    assert operators(folded(twice(lambda g, y: g.Mul(y, 2.0))).model)["Mul"] == 1
    assert "Add" not in left(folded(twice(lambda g, y: g.Add(y, 2.0))))


@pytest.mark.parametrize("after", [norm, lambda g, y: g.Add(g.Mul(y, g.positive(WIDTH, 1, 1)), g.normal(WIDTH, 1, 1))])
def test_a_batchnorm_is_and_the_report_says_so(after):
    report = folded(twice(after))
    assert left(report) == "Conv Conv Tanh Tanh"
    assert report.notes == ("copied the shared weights 'w0' to remove a BatchNorm",)


def test_branches_without_a_batchnorm_are_not_merged_into_a_copy():
    (unmerged,) = folded(twice(lambda g, y: g.Add(y, "x0"))).unmerged
    assert "shared weights" in unmerged.detail
