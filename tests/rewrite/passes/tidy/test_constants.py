"""What a graph computes from constants and from shapes."""

import numpy as np
import onnx
import pytest
from graphs import build, error, folded, left, save, session
from onnx import TensorProto

import bnfold


def weight_norm(g):
    direction = g.const(g.normal(24, 6, 7, 7))
    return g.Mul(g.Div(direction, g.ReduceL2(direction, [1, 2, 3])), g.positive(24, 1, 1, 1))


def spectral_norm(g):
    weight = g.const(g.normal(24, 6, 7, 7))
    return g.Div(weight, g.MatMul(g.normal(24), g.MatMul(g.Flatten(weight), g.normal(294))))


def standardized(g):
    ones, rows = np.ones(24), g.Reshape(g.normal(24, 6, 7, 7), [1, 24, -1])
    rows, *_ = g.BatchNormalization(rows, ones, 0 * ones, 0 * ones, ones, training_mode=1, outputs=3)
    return g.Reshape(rows, [24, 6, 7, 7])


@pytest.mark.parametrize("tidy", [True, False])
@pytest.mark.parametrize("weight", [weight_norm, spectral_norm, standardized])
def test_computed_weights_take_in_a_batchnorm(weight, tidy):
    assert left(folded(lambda g: g.bn(g.Conv(g.image(), weight(g), pads=[3] * 4), 24), tidy=tidy)) == "Conv"


def test_weights_standardized_before_opset_14_do_too():
    def recipe(g):
        rows, *_ = g.BatchNormalization(g.normal(1, 6, 6), *[g.positive(6)] * 4, outputs=5)
        return g.bn(g.Conv(g.image(), g.Reshape(rows, [6, 6, 1, 1])))

    assert left(folded(recipe, opset=13)) == "Conv"


def added(g, constant):
    return g.Add(g.input("batch", 1), constant)


def thirds(g):
    x, whole = g.input("batch", 40), g.const(g.normal(40, 60))
    return [g.MatMul(x, g.Slice(whole, [start], [end], [1])) for start, end in ((0, 10), (10, 30), (30, 60))]


def tied(g):
    table = g.const(g.normal(40, 40))
    return g.MatMul(g.Tanh(g.MatMul(g.input("batch", 40), table)), g.Transpose(table))


def stored_as(g, dtype):
    return g.Cast(g.const(g.normal(6, 6, 3, 3) * 50, dtype), to=TensorProto.FLOAT)


def through(g, narrow):
    return added(g, g.Cast(g.Cast(np.array([1.5, 2.6, -2.5, 1e3, 1e-3]), to=narrow), to=TensorProto.FLOAT))


CASES = {
    "start before the front": ("Add", lambda g: added(g, g.Slice(g.normal(5), [-9], [-(2**63)], [0], [-1]))),
    "down to a far end": ("Add", lambda g: added(g, g.Slice(g.normal(5), [3], [2**63 - 1], [0], [-1]))),
    "parts of one weight": ("MatMul MatMul MatMul", thirds),
    "tied weights": ("MatMul MatMul Tanh Transpose", tied),
    "repeated": ("Add Expand", lambda g: added(g, g.Expand(g.Exp(0.5), [1000]))),
    "repeated and summed": ("Add", lambda g: added(g, g.ReduceSum(g.Expand(0.5, [1000])))),
    "float16 weights": ("Cast Conv", lambda g: g.Conv(g.image(), stored_as(g, np.float16))),
    "int8 weights": ("Cast Conv Mul", lambda g: g.Conv(g.image(), g.Mul(stored_as(g, np.int8), g.Exp(-4.0)))),
    "through int8": ("Add", lambda g: through(g, TensorProto.INT8)),
    "through float16": ("Add", lambda g: through(g, TensorProto.FLOAT16)),
    "through float8": ("Add Cast Cast", lambda g: through(g, TensorProto.FLOAT8E4M3FN)),
    "an output": ("Identity Tanh", lambda g: [g.Tanh(g.image()), g.Exp(g.normal(3))]),
    "a type as a setting": (
        "Cast Optional OptionalHasElement Tanh",
        lambda g: [g.Tanh(g.image()), g.Cast(g.OptionalHasElement(g.Optional(type=g.info("", [2]).type)), to=1)],
    ),
    "random": ("Add RandomUniformLike", lambda g: added(g, g.RandomUniformLike(g.normal(3), seed=1.0))),
}


@pytest.mark.parametrize(("remains", "recipe"), CASES.values(), ids=CASES)
def test_constants_are_stored_unless_the_file_would_grow(remains, recipe):
    report = folded(recipe, opset=19)
    assert left(report) == remains
    assert report.after.bytes <= report.before.bytes + 64


def test_a_table_is_looked_up_with_room_that_was_saved():
    def recipe(g, duplicate):
        x, weight = g.input("batch", 40), g.normal(40, 40)
        y = g.MatMul(g.Tanh(g.MatMul(x, weight)), weight if duplicate else weight + 1)
        return g.MatMul(g.Tanh(y), g.Gather(g.normal(2, 10), g.const(np.arange(40) % 2, np.int64)))

    assert "Gather" in left(folded(lambda g: recipe(g, duplicate=False)))
    assert "Gather" not in left(folded(lambda g: recipe(g, duplicate=True)))


def test_a_division_that_overflows_is_left_alone():
    model = build(lambda g: [g.Tanh(g.image()), g.Div([-(2**63)], [-1]), g.Mod([1], [0])])
    assert left(bnfold.fold(model, verify=False)) == "Div Mod Tanh"


def test_external_weights_are_computed_too(tmp_path):
    model = build(lambda g: g.Conv(g.image(), weight_norm(g), pads=[3] * 4))
    bnfold.fold(save(model, tmp_path / "a.onnx", save_as_external_data=True), tmp_path / "b.onnx")
    result = onnx.load(tmp_path / "b.onnx")
    assert len(result.graph.node) == 1 and error(model, result) < 2e-5


def image(g):
    return g.input(1, 4, 10, 10)


SIZES = {
    "resize by 1.3": lambda g: g.Resize(image(g), "", [1, 1, 1.3, 0.7]),
    "aspect ratio": lambda g: g.Resize(image(g), "", "", [9, 5], axes=[1, 2], keep_aspect_ratio_policy="not_larger"),
    "slice down to a far end": lambda g: g.Slice(image(g), [5], [2**63 - 1], [2], [-1]),
    "window in the padding": lambda g: g.MaxPool(
        image(g), kernel_shape=[2, 2], strides=[3, 3], pads=[0, 0, 1, 1], ceil_mode=1
    ),
    "dilated pool": lambda g: g.MaxPool(image(g), kernel_shape=[2, 2], dilations=[3, 3], auto_pad="SAME_UPPER"),
    "squeeze without axes": lambda g: g.Squeeze(image(g), []),
    "einsum that broadcasts": lambda g: g.Einsum(image(g), g.normal(3, 4), equation="abcd,ab->abcd"),
    "output shape": lambda g: g.ConvTranspose(image(g), g.normal(4, 1, 2, 2), output_shape=[9, 9]),
    "output padding": lambda g: g.ConvTranspose(
        image(g), g.normal(4, 1, 3, 3), strides=[2, 2], output_padding=[1, 1], auto_pad="SAME_UPPER"
    ),
}


@pytest.mark.parametrize("recipe", SIZES.values(), ids=SIZES)
def test_a_size_that_onnx_infers_wrongly_is_not_stored(recipe):
    model = build(lambda g: g.Shape(recipe(g)))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert error(model, bnfold.fold(model, verify=False).model) == 0


@pytest.mark.parametrize(("size", "stride"), [(10, 2), (9, 2), (10, 1)])
def test_the_size_of_a_pool_that_rounds_up_is_known_where_runtimes_agree(size, stride):
    def recipe(g):
        x = g.input(1, 4, size, size)
        return g.Shape(g.MaxPool(x, kernel_shape=[3, 3], strides=[stride] * 2, pads=[1] * 4, ceil_mode=1))

    assert "MaxPool" not in left(folded(recipe))


def test_a_reshape_still_takes_an_empty_batch():
    def recipe(g):
        x = g.input("batch", 6, "h", "w")
        area = g.Mul(g.Shape(x, start=2, end=3), g.Shape(x, start=3))
        return g.Reshape(x, g.Concat(g.Shape(x, end=2), area, axis=0))

    (y,) = session(folded(recipe).model).run(None, {"x0": np.zeros((0, 6, 2, 3), np.float32)})
    assert y.shape == (0, 6, 6)
