"""Preprocessing goes into the model, judged against the original on inputs that numpy has preprocessed."""

import numpy as np
import pytest
from graphs import build, folded, left, save, session

import bnfold
from bnfold.commands.preprocessing import preprocessed
from bnfold.files.load import load
from bnfold.rewrite.options import Options

MEAN, STD = np.array([123.7, 116.3, 103.5]), np.array([58.4, 57.1, 50.4])
ALL = {"input_mean": MEAN, "input_std": STD, "reverse_channels": True}


def rgb(g):
    return g.input("batch", 3, 8, 8)


def channels_last(g):
    return g.Transpose(g.input("batch", 8, 8, 3), perm=[0, 3, 1, 2])


def first_layer(g):
    return g.pointwise(rgb(g), ins=3)


STEMS = {
    "unpadded": (first_layer, 1, "Conv"),
    "padded": (lambda g: g.bn(g.conv(rgb(g), ins=3)), 1, "Conv Sub"),
    "channels last": (lambda g: g.pointwise(channels_last(g), ins=3), 3, "Conv Transpose"),
    "its own maps": (
        lambda g: g.conv(g.bn(g.Mul(rgb(g), g.positive(3, 1, 1)), 3), ins=3),
        1,
        "BatchNormalization Conv",
    ),
    "reflected": (lambda g: g.pointwise(g.Pad(rgb(g), [0, 0, 1, 1] * 2, mode="reflect"), ins=3), 1, "Conv Pad"),
    "two readers": (lambda g: g.Mul(g.pointwise(x := rgb(g), ins=3), g.pointwise(x, ins=3)), 1, "Conv Conv Mul"),
    "depthwise": (lambda g: g.pointwise(rgb(g), ins=3, group=3), 1, "Conv Gather"),
    "narrow weights": (
        lambda g: g.Conv(rgb(g), g.Cast(g.const(g.normal(6, 3, 3, 3), np.float16), to=1)),
        1,
        "Cast Conv Gather Mul",
    ),
    "dead filters": (
        lambda g: g.Conv(rgb(g), g.normal(6, 3, 1, 1) * np.reshape([1] + [1e-36] * 5, (6, 1, 1, 1))),
        1,
        "Conv",
    ),
    "flattened": (lambda g: g.dense(g.Flatten(rgb(g)), 192), 1, "Flatten Gemm"),
    "flattened, channels last": (lambda g: g.dense(g.Flatten(g.input("batch", 2, 2, 3)), 12), 3, "Flatten Gemm"),
    "no batch": (lambda g: g.pointwise(g.Unsqueeze(g.input(3, 8, 8), [0]), ins=3), 0, "Conv Unsqueeze"),
    "features": (lambda g: g.dense(g.input("batch", 3), 3), 1, "Gemm"),
    "no layer": (lambda g: g.Tanh(rgb(g)), 1, "Div Gather Sub Tanh"),
}


@pytest.mark.parametrize(("recipe", "axis", "remains"), STEMS.values(), ids=STEMS)
def test_the_result_takes_raw_input(recipe, axis, remains, tmp_path):
    model = build(recipe)
    report = bnfold.fold(save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100), **ALL)
    shape = [d.dim_value or 2 for d in model.graph.input[0].type.tensor_type.shape.dim]
    raw = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
    cooked = ((raw.swapaxes(axis, -1)[..., ::-1] - MEAN) / STD).swapaxes(axis, -1).astype(np.float32)
    (want,), (got,) = session(model).run(None, {"x0": cooked}), session(report.model).run(None, {"x0": raw})
    np.testing.assert_allclose(got, want, atol=2e-5 * np.abs(want).max())
    options = Options(input_mean=MEAN, input_std=STD, reverse_channels=True)
    np.testing.assert_allclose(preprocessed(load(model), options).raw({"x0": cooked})["x0"], raw, atol=1e-3)
    assert left(report) == remains
    assert report.model.graph.input == model.graph.input


def test_any_order_of_channels_folds():
    assert (
        left(folded(lambda g: g.dense(g.Flatten(g.Gather(g.image(), [1, 2, 0, 5, 3, 4], axis=1)), 216)))
        == "Flatten Gemm"
    )


def test_before_describes_the_file_that_was_given():
    model = build(first_layer)
    assert bnfold.inspect(model, **ALL).before == bnfold.inspect(model).before


@pytest.mark.parametrize("command", [bnfold.fold, bnfold.inspect])
def test_a_failure_describes_the_file_that_was_given_too(command):
    model = build(lambda g: g.bn(g.Relu(first_layer(g))))
    with pytest.raises(bnfold.CheckFailed) as failure:
        command(model, require_all=True, **ALL)
    assert failure.value.report.before == bnfold.inspect(model).before


@pytest.mark.parametrize(
    "typed", ["1,2,3.5", " 1, 2, 3.5,", "[1 2 3.5]", "(1; 2; 3.5)", (1, 2, 3.5), ["1", "2", "3.5"]]
)
def test_values_as_users_type_them(typed):
    model = build(first_layer)
    assert bnfold.fold(model, input_mean=typed).model == bnfold.fold(model, input_mean=np.array([1, 2, 3.5])).model


def test_the_input_with_that_many_channels_is_meant():
    model = build(lambda g: [g.Tanh(g.input("batch", 2)), first_layer(g)])
    assert left(bnfold.fold(model, **ALL)) == "Conv Tanh"


REFUSALS = {
    "not the number of channels": (first_layer, {"input_mean": "1,2"}),
    "has 3 values, but": (first_layer, {"input_mean": "1,2,3", "input_std": "1,2"}),
    "must be positive, not 0": (first_layer, {"input_std": "1,0,1"}),
    "takes one number": (first_layer, {"input_std": "imagenet"}),
    "not 'nan'": (first_layer, {"input_mean": "nan"}),
    "cannot hold": (first_layer, {"input_std": 1e40}),
    "which input": (lambda g: g.Add(rgb(g), rgb(g)), ALL),
    "which axis": (lambda g: g.Tanh(g.input(1, 3, 8, 3)), ALL),
    "'x0' is uint8": (lambda g: g.Cast(g.input(1, 3, 8, 8, dtype=np.uint8), to=1), ALL),
}


@pytest.mark.parametrize(("message", "case"), REFUSALS.items(), ids=REFUSALS)
def test_what_is_unclear_is_refused(message, case):
    with pytest.raises(bnfold.BadInput, match=message):
        bnfold.inspect(build(case[0]), **case[1])
