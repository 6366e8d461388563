"""Rewrites are exact by their own argument, so these are folded without verification and run on awkward inputs."""

import numpy as np
import onnx
import pytest
from graphs import BN, build, error, left, operators, session
from onnx import TensorProto, helper

import bnfold


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def run(model, *inputs):
    return session(model).run(None, {f"x{index}": x for index, x in enumerate(inputs)})


def assert_exact(model, *samples, tolerance=2e-5, **options):
    report = bnfold.fold(model, verify=False, **options)
    for sample in samples:
        for got, want in zip(run(report.model, *sample), run(model, *sample), strict=True):
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)
    return report


def test_a_reshape_that_infers_the_batch_still_takes_an_empty_one():
    def recipe(g):
        x = g.input("batch", 8, "h", "w")
        area = g.Mul(g.Shape(x, start=2, end=3), g.Shape(x, start=3))
        return g.Reshape(x, g.Concat([-1, 8], area, axis=0))

    assert_exact(build(recipe), [normal(2, 8, 3, 4)], [normal(0, 8, 3, 4)])


@pytest.mark.parametrize(
    ("size", "fed"),
    [
        (lambda g, x: x, -1),
        (lambda g, x: x, 0),
        (lambda g, x: g.Sub(g.Shape(x), [2]), 5),
        (lambda g, x: g.Mul(g.Shape(x), [-1]), 5),
    ],
    ids=["fed as -1", "fed as 0", "subtracted", "negated"],
)
def test_a_size_that_turns_out_to_be_special_does_not_make_two_shapes_equal(size, fed):
    def recipe(g):
        x, target = (
            g.input("batch", 4),
            g.Concat(size(g, g.input("one" if fed > 0 else 1, dtype=np.int64)), [4], axis=0),
        )
        return g.Expand(g.Reshape(g.ReduceMean(x, [0]), target), g.Shape(g.Reshape(x, target)))

    assert_exact(build(recipe), [normal(3, 4), np.array([fed])])


FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def test_a_resize_that_keeps_the_number_of_channels_may_still_move_them():
    def by_ratio(g):
        y = g.pointwise(g.input(1, 6, 3, 20), outs=4)
        return g.bn(g.Resize(y, "", "", [5, 22], axes=[1, 3], keep_aspect_ratio_policy="not_larger", **FLOOR), 4)

    def by_fed_scale(g):
        return g.bn(g.Resize(g.pointwise(g.input(1, 6, 3, 20)), "", g.input(1), axes=[1], mode="linear"))

    assert_exact(build(by_ratio), [normal(1, 6, 3, 20)])
    assert_exact(build(by_fed_scale), [normal(1, 6, 3, 20), np.float32([1.1])])


def test_a_resize_with_computed_scales_for_height_and_width_is_crossed():
    model = build(lambda g: g.bn(g.Resize(g.conv(g.image()), "", g.Concat([1.0, 1.0], g.input(2), axis=0))))
    assert not assert_exact(model, [normal(2, 6, 6, 6), np.float32([1.5, 2])]).kept


def test_random_numbers_inside_a_constant_if_stay_random():
    def recipe(g):
        then, other = (g.body(lambda: g.RandomUniform(shape=[4], seed=1.0)) for _ in range(2))
        return g.Add(g.input(4), g.Exp(g.If(g.const(True, bool), then_branch=then, else_branch=other)))

    folded = session(bnfold.fold(build(recipe), verify=False).model)
    first, second = (folded.run(None, {"x0": normal(4)})[0] for _ in range(2))
    assert (first != second).all()


OMITTED = {
    "LSTM": (["", "y"], lambda g: [g.normal(3, 1, 4), g.normal(1, 16, 4), g.normal(1, 16, 4)], {"hidden_size": 4}),
    "LayerNormalization": (["z", "", "y"], lambda g: [g.normal(4, 1, 4), g.normal(4)], {}),
}


@pytest.mark.parametrize("op_type", OMITTED)
def test_a_constant_node_with_an_omitted_output_is_computed(op_type):
    outputs, inputs, attributes = OMITTED[op_type]

    def recipe(g):
        g.nodes.append(helper.make_node(op_type, list(map(g.const, inputs(g))), outputs, **attributes))
        return g.Add(g.input(1, 1, 4), "y")

    assert left(assert_exact(build(recipe), [normal(1, 1, 4)])) == "Add"


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_a_pad_before_a_dilated_pool_with_automatic_padding(mode):
    def recipe(g):
        x = g.Pad(g.input(2, 6, 8, 8), [0, 0, 1, 0, 0, 0, 0, 0])
        return g.AveragePool(
            x, kernel_shape=[3, 3], dilations=[2, 2], strides=[3, 3], auto_pad=mode, count_include_pad=1
        )

    assert_exact(build(recipe, opset=19), [normal(2, 6, 8, 8)])


@pytest.mark.parametrize("slope", [(1, 1, 1), (3,), (1,)], ids=str)
def test_a_prelu_whose_slope_enlarges_its_input(slope):
    def recipe(g):
        y = g.PRelu(g.input("batch", 1), np.full(slope, 0.25))
        return [g.info(y), g.Shape(y)]

    model = build(recipe)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    assert ("PRelu" in left(assert_exact(model, [normal(2, 1)]))) == (slope != (1,))


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_range_up_to_a_vector_of_one(is_constant):
    def recipe(g):
        x = g.input(3, 4)
        start = g.const(0, np.int64) if is_constant else g.input(dtype=np.int64)
        steps = g.Range(start, g.Abs(g.Shape(x, start=1)), g.const(1, np.int64))
        return g.Add(x, g.Cast(steps, to=TensorProto.FLOAT))

    report = assert_exact(build(recipe), [normal(3, 4), np.array(0)][: 2 - is_constant])
    assert left(report) == ("Add" if is_constant else "Add Cast Range")


def test_a_setting_that_loads_only_while_it_is_computed_stays_so():
    model = build(lambda g: g.Mul(x := g.input(4), g.HannWindow(g.Abs(g.Shape(x)))))
    assert_exact(model, [normal(4)])


@pytest.mark.parametrize("is_shadowed", [True, False])
def test_preprocessing_reaches_into_a_loop_unless_the_name_is_its_own(is_shadowed):
    def recipe(g):
        x, shape = g.input(1, 3, 4, 4), [1, 3, 4, 4]
        own = x if is_shadowed else "carried"
        inputs = [g.info("i", [], np.int64), g.info("go", [], bool), g.info(own, shape)]
        body = g.body(lambda: [g.info(g.Identity("go"), [], bool), g.info(g.Add(own, x), shape)], inputs)
        return g.info(g.Loop(g.const(3, np.int64), g.const(True, bool), x, body=body), shape)

    model, x = build(recipe), normal(1, 3, 4, 4)
    np.testing.assert_allclose(run(bnfold.fold(model, input_std=2, verify=False).model, x), run(model, x / 2))


def test_mxnets_spatial_0_is_folded_and_verified():
    def model(spatial):
        return build(lambda g: g.bn(g.Tanh(g.bn(g.conv(g.image()), spatial=spatial)), spatial=spatial), opset=8)

    report = bnfold.fold(model(0))
    assert report.verification.equivalent and left(report) == f"{BN} Conv Tanh"
    assert error(model(1), report.model) < 2e-5
    assert bnfold.verify(model(0), report.model).equivalent
    assert left(bnfold.fold(model(0), opset=14)) == f"{BN} Conv Tanh"


@pytest.mark.parametrize("variance", [-7.8e-13, -5e-6])
def test_a_variance_that_was_rounded_below_zero_folds(variance):
    model = build(lambda g: g.bn(g.conv(g.image()), gamma=[1e-3, 1], variance=[variance, 1]))
    report = bnfold.fold(model)
    assert left(report) == "Conv" and error(model, report.model) < 2e-5


@pytest.mark.parametrize(("listed", "batchnorms"), [(12, 0), (2, 1)])
def test_weights_are_constant_if_nearly_all_are_listed_as_inputs(listed, batchnorms):
    model = build(
        lambda g: g.Reshape(g.conv(g.Relu(g.bn(g.conv(g.Relu(g.bn(g.conv(g.image())))))), bias=False), [0, -1])
    )
    for weight in model.graph.initializer[2:4] if listed == 2 else model.graph.initializer[:listed]:
        model.graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    result = bnfold.fold(model).model
    onnx.checker.check_model(result)
    assert operators(result)[BN] == batchnorms and len(result.graph.input) == (3 if batchnorms else 1)


def to_a_fixed_size(g):
    x = g.input(1, 3, "h", "w")
    sizes = g.Cast(g.Slice(g.Shape(x), [2], [4]), to=TensorProto.FLOAT)
    return g.Resize(x, g.Concat([1.0, 1.0], g.Div([12.0, 12.0], sizes), axis=0), mode="nearest")


@pytest.mark.parametrize("recipe", [to_a_fixed_size, lambda g: g.Resize(g.input(1, 3, "h", "w"), [1, 1, 0.7, 1.7])])
def test_a_resize_of_opset_10_rounds_as_before_in_a_later_opset(recipe):
    samples = [[normal(1, 3, *sizes)] for sizes in ((5, 7), (32, 19), (7, 32))]
    assert_exact(build(recipe, opset=10, ir_version=6), *samples, opset=14)


@pytest.mark.parametrize(
    "recipe",
    [
        lambda g: g.Clip(g.image(), min=0.0, max=0.7),
        lambda g: g.Clip(g.image(), min=0.1, max=float(np.finfo(np.float32).max)),
        lambda g: g.Pad(g.image(), pads=[0, 0, 1, 1] * 2, value=0.3),
    ],
)
def test_float16_attributes_become_float16_inputs(recipe):
    model = build(recipe, dtype=np.float16, opset=10, ir_version=6)
    report = assert_exact(model, [normal(2, 6, 6, 6, dtype=np.float16)], opset=14, tolerance=1e-3)
    onnx.checker.check_model(report.model, full_check=True)


@pytest.mark.parametrize("channels", [6, "channels"])
def test_a_group_normalization_gets_a_scale_for_each_channel_in_opset_21(channels):
    model = build(lambda g: g.GroupNormalization(g.input(2, channels, 4), g.positive(2), g.normal(2), num_groups=2))
    report = assert_exact(model, [normal(2, 6, 4)], opset=21)
    assert left(report) == "GroupNormalization" or channels != 6


def test_a_softmax_over_the_last_axis_stays_one_node_in_a_later_opset():
    model = build(lambda g: g.Softmax(g.Reshape(g.input("n", 6), g.input(3, dtype=np.int64)), axis=2), opset=11)
    assert left(assert_exact(model, [normal(2, 6), np.array([2, 2, 3])], opset=14)) == "Reshape Softmax"
