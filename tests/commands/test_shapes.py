"""--set-shape: static shapes, other sizes, and the interface. The batch has its own tests, in graph/batching."""

import numpy as np
import onnx
import pytest
from graphs import build, conv_bn, error, left, save, session
from onnx import TensorProto, helper

import bnfold


def shapes(infos):
    return [[dim.dim_value or dim.dim_param for dim in info.type.tensor_type.shape.dim] for info in infos]


def with_a_grid(g):
    x = g.conv(g.input("batch", 6, "h", "w"))
    area = g.ReduceProd(g.Shape(x, start=2), keepdims=0)
    grid = g.Cast(g.Range(g.const(0, np.int64), area, g.const(1, np.int64)), to=TensorProto.FLOAT)
    return g.MatMul(g.Reshape(x, g.Concat(g.Shape(x, end=2), [-1], axis=0)), g.Unsqueeze(grid, [1]))


def test_all_that_follows_from_a_static_shape_is_computed():
    model = build(with_a_grid)
    report = bnfold.fold(model, set_shape="2x6x30x40")
    assert left(report) == "Conv MatMul Reshape" and error(report.model, model) < 2e-5
    assert shapes([*report.model.graph.input, *report.model.graph.output]) == [[2, 6, 30, 40], [2, 6, 1]]
    assert (report.before.nodes, report.before.bytes) == (len(model.graph.node), model.ByteSize())
    assert bnfold.inspect(model, set_shape="2x6x30x40").after.nodes == 3


def test_low_precision_weights_stay_small():
    model = build(lambda g: g.Conv(g.image(), g.Cast(g.const(g.normal(6, 6, 3, 3), np.float16), to=TensorProto.FLOAT)))
    assert left(bnfold.fold(model, set_shape="1,6,6,6")) == "Cast Conv"


def test_a_named_dimension_changes_in_every_input():
    model = build(lambda g: g.Add(g.input("n", "t", 4), g.input("n", "t", 1)))
    assert shapes(bnfold.fold(model, set_shape="x0:?,9,4").model.graph.input) == [["n", 9, 4], ["n", 9, 1]]


def test_a_renamed_dimension_is_renamed_in_the_outputs():
    model = build(lambda g: g.info(g.Add(g.input("n", 4), g.input("n", 4)), ["n", 4]))
    assert shapes(bnfold.fold(model, set_shape="x0:batch,4").model.graph.output) == [["batch", 4]]


def flattening(g):
    return g.dense(g.Reshape(g.bn(g.conv(g.input(1, 6, 4, 4))), [1, 96], name="flatten"), 96)


def test_another_fixed_batch():
    model, x = build(flattening), np.float32(np.random.default_rng(0).normal(size=(3, 6, 4, 4)))
    result = bnfold.fold(model, set_shape=[3, 6, 4, 4]).model
    want = [session(model).run(None, {"x0": row[None]})[0][0] for row in x]
    np.testing.assert_allclose(session(result).run(None, {"x0": x})[0], want, atol=1e-5)
    assert shapes(result.graph.output) == [[3, 6]]


def test_the_report_counts_the_parameters_of_the_file_that_was_given():
    model = build(lambda g: g.Slice(g.input(1, 4), g.const([0, 0], np.int32), g.const([1, 2], np.int32)))
    before = bnfold.fold(model, set_shape=[5, 4]).before
    assert (before.nodes, before.parameters) == (1, 4)


def test_a_fixed_and_a_dynamic_batch_get_one_size():
    def model(*batches):
        return build(lambda g: g.Add(*(g.input(batch, 4) for batch in batches)))

    result = bnfold.fold(model(1, "N"), set_shape=["x0:3,4", "x1:3,4"]).model
    assert shapes([*result.graph.input, *result.graph.output]) == [[3, 4]] * 3 and error(model(3, 3), result) == 0


@pytest.mark.parametrize(("dims", "given"), [(("seq", 4), "3,4"), ((4, "n"), "4,3")])
def test_a_dynamic_dimension_may_get_the_size_of_the_batch_by_chance(dims, given):
    model = build(lambda g: g.Gemm(g.input(1, 4), g.input(*dims), transB=int(dims[0] == "seq")))
    assert shapes(bnfold.fold(model, set_shape=["x0:3,4", f"x1:{given}"]).model.graph.output) == [[3, 3]]


@pytest.mark.parametrize("shape", [[1, 6, 9, 12], ["n", 6, "h", "w"], [2, 6, "h", "w"]], ids=str)
def test_a_model_that_holds_no_sizes_takes_others(shape):
    def model(*given):
        return build(lambda g: g.Reshape(g.bn(g.conv(g.input(*given))), [int(given[0] == 1), -1, 3]))

    result = bnfold.fold(onnx.shape_inference.infer_shapes(model(1, 6, 4, 4)), set_shape=shape).model
    assert shapes(result.graph.input) == [shape] and error(result, model("n", 6, "h", "w")) < 2e-5


def image(g):
    return g.input(1, 6, 4, 4)


CANNOT_RUN = {
    "channels": (lambda g: g.conv(g.input(1, "c", 4, 4), name="culprit"), "1,5,4,4"),
    "too small": (lambda g: g.conv(g.input(1, 6, "h", "w"), pads=[0] * 4, name="culprit"), "1,6,2,9"),
    "uneven": (lambda g: g.Reshape(g.input(1, 6, "h", "w"), [1, 4, -1], name="culprit"), "1,6,3,3"),
    "dense": (lambda g: g.Gemm(g.Flatten(image(g)), g.normal(96, 2), name="culprit"), "1,6,h,w"),
    "reshape": (lambda g: g.Reshape(image(g), [1, 96], name="culprit"), "1,6,8,8"),
    "would grow the batch": (lambda g: g.Reshape(image(g), [-1, 96], name="culprit"), "1,6,8,8"),
    "portrait for landscape": (lambda g: g.Reshape(g.input(1, 6, 2, 8), [1, 2, 3, 2, 8], name="culprit"), "1,6,8,2"),
    "flattened in another order": (lambda g: g.Flatten(g.input(1, 6, 2, 8), name="culprit"), "1,6,8,2"),
    "would grow the channels": (lambda g: g.Reshape(image(g), [1, 2, -1, 4, 4], name="culprit"), "1,6,8,8"),
    "would crop": (lambda g: g.Slice(image(g), [1], [4], [2], name="culprit"), "1,6,8,8"),
    "would not enlarge": (lambda g: g.Resize(image(g), "", "", [1, 6, 8, 8], name="culprit"), "1,6,h,w"),
    "positions": (lambda g: g.Add(image(g), g.normal(4, 4), name="culprit"), "1,6,h,w"),
}


@pytest.mark.parametrize(("recipe", "shape"), CANNOT_RUN.values(), ids=CANNOT_RUN)
def test_a_shape_that_does_not_suit_the_model_is_bad_input(recipe, shape):
    with pytest.raises(bnfold.BadInput, match=r"cannot take 'x0' of shape .*'culprit'"):
        bnfold.inspect(build(recipe), set_shape=shape)


def test_so_is_one_that_fails_only_in_onnxruntime():
    model = build(lambda g: g.Pad(g.input(1, "length"), [0, 5, 0, 5], mode="reflect"))
    with pytest.raises(bnfold.BadInput, match=r"cannot take 'x0' of shape \[1, 3\]"):
        bnfold.fold(model, set_shape="1,3")


@pytest.mark.parametrize(
    ("shape", "message"),
    [("6,6,6", "gives 3 dimensions"), ("y:1,6,6,6", "inputs are 'x0'"), ("0,6,6,6", "cannot read the shape")],
)
def test_a_mistyped_shape(shape, message):
    with pytest.raises(bnfold.BadInput, match=message):
        bnfold.fold(build(conv_bn), set_shape=shape)


def test_a_branch_that_cannot_run_at_the_shape_goes():
    def recipe(g):
        x = g.input(1, "length")
        then, other = (g.body(lambda n=n: g.MatMul(x, g.normal(n, 2))) for n in (8, 16))
        return g.If(g.input(dtype=bool), then_branch=then, else_branch=other)

    report = bnfold.fold(build(recipe), set_shape="x0:1,16")
    assert left(report) == "MatMul" and "only one branch" in report.notes[0]


def test_a_squeeze_that_depends_on_the_size_is_settled():
    def recipe(g):
        x = g.input("n", "length")
        then, other = g.body(lambda: g.Squeeze(x, [1])), g.body(lambda: g.Identity(x))
        return g.Tanh(g.If(g.Equal(g.Shape(x, start=1), [1]), then_branch=then, else_branch=other))

    report = bnfold.fold(build(recipe), set_shape="2,5")
    assert left(report) == "Tanh" and shapes(report.model.graph.output) == [[2, 5]]


@pytest.mark.parametrize("form", ["external data", "IR 3", "listed weights"])
def test_files_of_every_form(tmp_path, form):
    model = build(flattening, opset=8, ir_version=3 if form == "IR 3" else 4)
    for weight in model.graph.initializer if form != "external data" else ():
        model.graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    source = save(model, tmp_path / "a.onnx", save_as_external_data=form == "external data", size_threshold=100)
    report = bnfold.fold(source, tmp_path / "b.onnx", set_shape="batch,6,4,4", input_std=2)
    assert report.verification.equivalent and not report.kept
    assert shapes(onnx.load(tmp_path / "b.onnx").graph.output) == [["batch", 6]]
