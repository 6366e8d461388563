"""The sizes of random samples: long enough to reach every weight, and no costlier than that takes."""

import numpy as np
import pytest
from graphs import build
from onnx import TensorProto

import bnfold


def attention(g, queries, keys, factor=1.0):
    scores = g.MatMul(g.Tanh(g.Mul(queries, factor)), g.Transpose(keys, perm=[0, 2, 1]))
    return g.MatMul(g.Softmax(scores), keys)


def strided_audio(g, factor):
    x = g.Unsqueeze(g.input("batch", "time"), [1])
    for ins, stride in ((1, 5), (6, 8), (6, 8)):
        x = g.conv(x, (stride + 1,), ins, strides=[stride], pads=[0, 0])
    frames = g.Transpose(x, perm=[0, 2, 1])
    return attention(g, frames, frames, factor)


def framed_audio(g, factor):
    spectrum = g.STFT(g.input("batch", "time", 1), g.const(1000, np.int64), g.positive(400))
    frames = g.Mul(g.Reshape(spectrum, [0, 0, 402]), 0.01)
    return attention(g, frames, frames, factor)


def with_a_corner_scaled(g, shape, factor):
    weights = g.normal(*shape)
    weights[(..., *[0] * len(shape[2:]))] *= factor
    return weights


def dilated(g, factor):
    x = g.MaxPool(g.input("batch", 6, "h", "w"), kernel_shape=[8, 8], strides=[8, 8])
    return g.Conv(x, with_a_corner_scaled(g, (6, 6, 3, 3), factor), dilations=[24, 24], pads=[24] * 4)


def causal(g, factor):
    x = g.Pad(g.input("batch", 6, "time"), [0, 0, 512, 0, 0, 0])
    return g.Conv(x, with_a_corner_scaled(g, (6, 6, 2), factor), dilations=[512])


def deep(g, factor):
    x = g.AveragePool(g.input("batch", 6, "h", "w"), kernel_shape=[1, 1], strides=[128, 128])
    return g.Conv(x, with_a_corner_scaled(g, (6, 6, 3, 3), factor), auto_pad="SAME_UPPER")


@pytest.mark.parametrize("recipe", [strided_audio, framed_audio, dilated, causal, deep])
def test_a_fault_that_shows_only_on_long_inputs_is_found(recipe):
    sound, faulty = (build(lambda g, factor=factor: recipe(g, factor)) for factor in (1.0, 0.5))
    assert bnfold.verify(sound, faulty).verdict == "different"
    assert bnfold.verify(sound, sound).equivalent


def longest(report):
    return max(max(shape[2:]) for sample in report.input_shapes for shape in sample.values())


def test_a_fold_is_checked_on_such_an_input_too():
    assert longest(bnfold.fold(build(lambda g: g.bn(dilated(g, 1.0)))).verification) > 8 * 24


@pytest.mark.parametrize(("channels", "dilation", "length"), [(16, 1, 128), (384, 1, 64), (384, 60, 128)])
def test_a_costly_model_is_folded_on_smaller_samples_if_they_reach_every_weight(channels, dilation, length):
    def recipe(g):
        x = g.pointwise(g.input(1, 6, "h", "w"), outs=channels)
        x = g.conv(g.Relu(x), (3, 3), channels, channels, dilations=[dilation] * 2, pads=[dilation] * 4)
        return g.bn(x, channels)

    assert longest(bnfold.fold(build(recipe)).verification) == length


@pytest.mark.parametrize("tokens", ["tokens", 1])
def test_a_decoder_gets_a_mask_as_long_as_its_cache_and_its_tokens_together(tokens):
    def model(factor):
        def recipe(g):
            x, mask = g.input("batch", tokens, 6), g.input("batch", "total", dtype=np.int64)
            keys, values = (g.Concat(g.input("batch", past, 6), x, axis=1) for past in ("keys", "values"))
            bias = g.Unsqueeze(g.Mul(g.Sub(1.0, g.Cast(mask, to=TensorProto.FLOAT)), -1e4), [1])
            weights = g.Softmax(g.Add(g.MatMul(g.Mul(x, factor), g.Transpose(keys, perm=[0, 2, 1])), bias))
            return g.MatMul(weights, values)

        return build(recipe)

    report = bnfold.verify(model(0.5), model(0.5))
    assert report.equivalent and all(sample["x2"][1] >= 1 for sample in report.input_shapes)
    assert max(sample["x2"][1] for sample in report.input_shapes) >= 64
    assert bnfold.verify(model(0.5), model(0.6)).verdict == "different"


def test_a_refusal_names_the_shapes_that_were_tried():
    model = build(lambda g: g.Reshape(g.input("batch", "time"), [1, 77]))
    with pytest.raises(bnfold.CouldNotVerify, match=r"other inputs than 'x0' \[1, 64\]"):
        bnfold.fold(model)
