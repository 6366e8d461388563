"""`--equalize` changes no output, and helps onnxruntime's per-tensor quantizer."""

import numpy as np
import onnx
import pytest
from graphs import error, folded, session
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from quantized import rows_for, snr
from random_graphs import random_model

import bnfold

UNEVEN = np.logspace(-1.5, 1.5, 16)


class Samples(CalibrationDataReader):
    def __init__(self, rows):
        self.feeds = iter([{"x0": rows}])

    def get_next(self):
        return next(self.feeds, None)


def making(g, x):
    return g.BatchNormalization(g.conv(x, outs=16), UNEVEN, 0 * UNEVEN, g.normal(16), g.positive(16))


def reading(g, x):
    return g.Conv(x, g.normal(6, 16, 1, 1) / UNEVEN[:, None, None])


RECIPES = {
    "BatchNorm": lambda g: reading(g, g.Relu(making(g, g.image()))),
    "folded already": lambda g: reading(
        g, g.Relu(g.Conv(g.image(), g.normal(16, 6, 1, 1) * UNEVEN[:, None, None, None]))
    ),
    "depthwise": lambda g: reading(g, g.Conv(g.Relu(making(g, g.image())), g.normal(16, 1, 3, 3), group=16)),
    "residual": lambda g: reading(g, g.MaxPool(g.Add(making(g, g.image()), making(g, "x0")), kernel_shape=[2, 2])),
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_per_tensor_quantizer_gains(recipe, tmp_path):
    def decibels(model):
        onnx.save(model, tmp_path / "float.onnx")
        quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Samples(rows := rows_for(model)))
        return snr(*(session(each).run(None, {"x0": rows})[0] for each in (tmp_path / "int8.onnx", model)))

    assert decibels(folded(recipe, equalize=True).model) > decibels(folded(recipe).model) + 10


@pytest.mark.parametrize("between", [lambda g, x: g.Clip(x, 0.0, 6.0), lambda g, x: g.Tanh(x)])
def test_nothing_changes_where_a_scale_cannot_pass(between):
    def recipe(g):
        return reading(g, between(g, making(g, g.image())))

    assert folded(recipe, equalize=True).model == folded(recipe).model


def test_it_is_exact_on_random_graphs():
    for seed in range(100):
        model = random_model(seed)
        assert error(model, bnfold.fold(model, equalize=True, verify=False).model) < 2e-5, seed
