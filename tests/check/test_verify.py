from importlib import import_module

import numpy as np
import onnx
import pytest
from graphs import Builder, build, conv_bn, save
from onnx import TensorProto, helper, numpy_helper

import bnfold
from bnfold.check.user_inputs import parse_shapes


def altered(model, index=0, factor=1.01):
    """A copy with the first channel of one weight slightly off."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = copy.graph.initializer[index]
    array = numpy_helper.to_array(tensor).copy()
    array[0] *= factor
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return copy


def test_equal_models_run_at_two_batch_sizes():
    report = bnfold.verify(build(conv_bn), build(conv_bn))
    assert report.equivalent and report.worst.error == 0
    assert [shapes["x0"][0] for shapes in report.input_shapes] == [1, 2, 1, 1]


def test_a_mismatch_names_the_tensor_and_advises_no_tolerance():
    model = build(conv_bn)
    report = bnfold.verify(model, altered(model))
    assert (report.verdict, report.first_mismatch.tensor) == ("different", model.graph.output[0].name)
    assert not report and report.passing_tolerance is None and "--tolerance" not in report.reason


def test_a_tolerance_is_advised_for_what_could_be_rounding():
    model = build(conv_bn)
    report = bnfold.verify(model, other := altered(model, factor=1.0005))
    assert not report and f"--tolerance {report.passing_tolerance:.1e}" in report.reason
    assert bnfold.verify(model, other, tolerance=report.passing_tolerance).equivalent
    assert not bnfold.verify(model, other, tolerance=report.passing_tolerance / 2).equivalent


HEADS = {
    "sigmoid": lambda g, y: g.Sigmoid(g.Sub(y, 1000.0)),
    "softmax": lambda g, y: g.Softmax(g.Mul(y, 1e4), axis=1),
    "argmax": lambda g, y: g.Identity(g.ArgMax(g.Softmax(y, axis=1), axis=1)),
    "threshold": lambda g, y: g.Greater(y, 100.0),
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_a_head_neither_hides_a_fault_nor_fails_a_correct_pair(head):
    model = build(lambda g: head(g, g.bn(g.conv(g.input(1, 6, 40, 40)))))
    assert bnfold.verify(model, bnfold.fold(model).model).equivalent
    assert bnfold.verify(model, altered(model, factor=1.2)).first_mismatch.role == "head"


def test_a_changed_head_is_caught():
    first, second = (build(lambda g, axis=axis: g.Softmax(g.conv(g.image()), axis=axis)) for axis in (1, 2))
    assert bnfold.verify(first, second).first_mismatch.role == "output"


def test_a_mask_does_not_excuse_a_fault_before_a_softmax():
    model = build(lambda g: g.Softmax(g.Add(g.dense(g.input("batch", 6)), np.array([0, 0, 0, 0, -1e4, -1e9]))))
    assert bnfold.verify(model, altered(model)).verdict == "different"


HIDING = {
    "a mask": lambda g, y: g.Add(y, np.array([0, 0, 0, 0, 0, -1e9])),
    "large neighbors": lambda g, y: g.Concat(y, g.Mul(g.input("batch", 6), 1e5), axis=1),
    "a selection of nothing": lambda g, y: g.Compress(y, g.Greater(g.input(6), 100.0), axis=1),
    "chance": lambda g, y: g.Multinomial(y),
}


@pytest.mark.parametrize("tail", HIDING.values(), ids=HIDING)
def test_a_fault_is_found_behind(tail):
    model = build(lambda g: tail(g, g.dense(g.input("batch", 6))))
    assert bnfold.verify(model, altered(model)).verdict == "different"
    assert bnfold.verify(model, model).equivalent


def test_heads_are_paired_across_different_reshapes():
    def ending(reshape):
        return build(lambda g: g.info(g.Identity(reshape(g, HEADS["softmax"](g, g.dense(g.input(1, 6)))), name="y")))

    first, second = ending(lambda g, y: g.Flatten(y)), ending(lambda g, y: g.Reshape(y, [1, 6]))
    second.graph.node[-1].output[0] = second.graph.output[0].name = first.graph.output[0].name
    assert bnfold.verify(first, second).equivalent
    assert bnfold.verify(first, altered(second)).verdict == "different"


def test_random_numbers_must_be_drawn_alike():
    small, large = (build(lambda g, s=s: g.Add(x := g.image(), g.RandomNormalLike(x, scale=s))) for s in (0.1, 10.0))
    assert bnfold.verify(small, large).verdict == "different"
    dropping = build(lambda g: g.bn(g.conv(g.Dropout(g.conv(g.image()), 0.5, g.const(True, bool)))))
    assert not bnfold.fold(dropping).kept


def test_height_and_width_are_told_apart():
    def width_by(axis):
        return build(lambda g: g.Mul(x := g.input(1, "h", "w"), g.Cast(g.Shape(x, start=axis, end=axis + 1), to=1)))

    assert bnfold.verify(width_by(1), width_by(2)).verdict == "different"


def test_a_name_on_two_axes_means_one_size():
    model = build(lambda g: g.Add(g.input("batch", "tokens", 6), g.input("tokens", 6)))
    assert bnfold.verify(model, model).input_shapes[0] == {"x0": (1, 64, 6), "x1": (64, 6)}


def test_flags_are_tried_apart():
    def gated(kind):
        return build(lambda g: g.Where(getattr(g, kind)(g.input(dtype=bool), g.input(dtype=bool)), g.image(), 0.0))

    assert bnfold.verify(gated("And"), gated("Or")).verdict == "different"


def test_an_input_that_can_no_longer_be_set_is_a_difference():
    model = build(conv_bn)
    model.graph.input.append(Builder().info(model.graph.initializer[1].name, [6]))
    assert "lets callers set" in bnfold.verify(model, build(conv_bn)).reason


def chaotic(g):
    x = g.input(4, 32)
    for _ in range(26):
        x = g.Tanh(g.bn(g.Gemm(x, g.normal(32, 32) * 1.5), 32))
    return x


def test_an_excused_error_is_not_shown_as_a_tolerance(cli, tmp_path):
    printed = cli("fold", save(build(chaotic), tmp_path / "m.onnx")).stdout
    assert "(explained by rounding)" in printed and "(tolerance" not in printed


def test_rounding_that_a_model_amplifies_is_told_from_a_fault():
    model = build(chaotic)
    report = bnfold.fold(model)
    assert not report.kept and "amplifies rounding" in report.verification.reason
    assert bnfold.verify(model, report.model).equivalent
    assert not bnfold.verify(model, report.model, tolerance=1e-4).equivalent
    assert not bnfold.verify(model, altered(model)).equivalent


def test_a_model_that_draws_random_numbers_folds():
    model = build(lambda g: g.bn(g.conv(g.Add(y := g.bn(g.conv(g.image())), g.Tanh(g.RandomNormalLike(y))))))
    assert not bnfold.fold(model).kept


def all_nan(g):
    return g.bn(g.conv(g.Sqrt(g.Neg(g.Exp(g.image())))))


@pytest.mark.parametrize(
    "recipe",
    [
        all_nan,
        lambda g: g.Sqrt(g.Sub(-1.0, g.Abs(g.conv(g.image())))),
        lambda g: [all_nan(g), g.Tanh(g.image())],
        lambda g: g.dense(g.Relu(g.Neg(g.Abs(g.input("batch", 6))))),
        lambda g: g.Relu(g.Neg(g.Abs(g.image()))),
        lambda g: g.Slice(g.image(), [0], [0], [1]),
    ],
)
def test_nothing_informative_is_no_proof(recipe):
    report = bnfold.verify(build(recipe), build(recipe))
    assert report.verdict == "could not verify" and "--inputs" in report.reason


def test_fold_needs_something_informative_only_if_it_rewrites():
    with pytest.raises(bnfold.CouldNotVerify, match="--no-verify"):
        bnfold.fold(build(all_nan))
    assert bnfold.fold(build(all_nan), keep="*").verification.equivalent


def test_a_rewrite_that_cannot_be_checked_is_left_out():
    report = bnfold.fold(build(lambda g: [conv_bn(g), all_nan(g)]))
    assert [outcome.action for outcome in report.batchnorms] == ["folded", "kept"]
    assert "could not be checked" in report.kept[0].detail


def test_an_original_that_does_not_run():
    model = build(conv_bn, dtype=np.float64)
    with pytest.raises(bnfold.CouldNotVerify, match=r"Conv.*--no-verify"):
        bnfold.fold(model)
    assert not bnfold.fold(model, verify=False).kept


@pytest.mark.parametrize(
    "other",
    [
        lambda g: g.Relu(g.input(1, 6)),
        lambda g: g.Relu(g.input("batch", 6, dtype=np.float64)),
        lambda g: [g.Relu(g.input("batch", 6)), g.input(1)],
        lambda g: g.Tanh(g.input("batch", 6)),
    ],
)
def test_another_interface_is_a_difference(other):
    assert bnfold.verify(build(lambda g: g.Relu(g.input("batch", 6))), build(other)).verdict == "different"


def test_a_model_that_fails_at_another_batch_size_differs():
    first, second = (build(lambda g, n=n: g.Reshape(g.input("batch", 6), [n, 6])) for n in (-1, 1))
    assert bnfold.verify(first, second).verdict == "different"
    assert bnfold.verify(second, second).equivalent


def test_integer_boolean_and_string_tensors():
    def recipe(g):
        y = g.bn(g.dense(g.Gather(g.normal(2, 6), g.input("batch", dtype=np.int64))))
        number = g.Cast(text := g.input("batch", 1, dtype=object), to=TensorProto.FLOAT)
        y = g.Where(g.input("batch", 6, dtype=bool), y, number)
        return [g.Gather(g.const(list("abcdef"), object), g.ArgMax(y, axis=1)), g.Less(y, 0.0), g.Identity(text)]

    report = bnfold.fold(build(recipe))
    assert report.verification.equivalent and not report.kept


@pytest.mark.parametrize("dims", [(-1, 6, -1, -1), ("?", "?", "?", "?"), (None, 6, "None", "None"), None], ids=str)
def test_open_sizes_as_files_write_them(dims):
    g = Builder()
    g.inputs.append(g.info("x", dims))
    y = g.bn(g.conv("x"))
    coarse = g.Resize(g.MaxPool(y, kernel_shape=[128, 128], strides=[128, 128]), "", [1.0, 1.0, 128.0, 128.0])
    report = bnfold.fold(g.model(g.Concat(y, coarse, axis=1)))
    assert report.verification.input_shapes[0] == {"x": (1, 6, 256, 256)} and not report.kept


@pytest.mark.parametrize(
    "text",
    [
        "1,3,8,8",
        "1x3x8x8",
        "1X3X8X8",
        " 1, 3, 8, 8 ",
        "[1, 3, 8, 8]",
        "(1,3,8,8,)",
        "1 3 8 8",
        "1\u00d73\u00d78\u00d78",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_shapes([text, f"input:0:{text}"]) == [(None, (1, 3, 8, 8)), ("input:0", (1, 3, 8, 8))]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("", "cannot read"),
        ("1,,3", "cannot read"),
        ("1,0,3", "cannot read"),
        ("1.5,6", "cannot read"),
        ("y:1,6,6,6", "names 'y'"),
        ("1,3,6,6", "does not fit"),
    ],
)
def test_bad_shapes(shape, message):
    with pytest.raises(bnfold.BadInput, match=message):
        bnfold.fold(build(conv_bn), input_shapes=[shape])


@pytest.mark.parametrize("keyed", [True, False])
def test_real_inputs_make_a_model_verifiable(tmp_path, keyed):
    model, data = (
        build(lambda g: g.bn(g.conv(g.Log(g.Sub(g.input(2, 6, 6, 6), 50.0))))),
        np.random.default_rng(0).uniform(60, 255, (6, 6, 6, 6)),
    )
    np.savez(tmp_path / "inputs.npz", *[data][keyed:], **({"x0": data, "labels": [1]} if keyed else {}))
    assert bnfold.verify(model, model).verdict == "could not verify"
    assert len(bnfold.fold(model, inputs=tmp_path / "inputs.npz").verification.input_shapes) == 3


def test_pickled_inputs_are_refused(tmp_path):
    np.savez(tmp_path / "inputs.npz", x0=np.array([{}]))
    with pytest.raises(bnfold.BadInput, match="plain arrays"):
        bnfold.fold(build(conv_bn), inputs=tmp_path / "inputs.npz")


def test_huge_tensors_are_refused_before_they_are_made():
    with pytest.raises(bnfold.CouldNotVerify, match="the limit is 1 GiB"):
        bnfold.fold(build(lambda g: g.bn(g.conv(g.input(1, 6, 10**4, 10**4)))))
    with pytest.raises(bnfold.CouldNotVerify, match="the limit is 8 GiB"):
        bnfold.fold(build(lambda g: g.bn(g.conv(g.image(), pads=[10**5] * 4))))


def test_a_loop_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr("bnfold.limits.RUN_SECONDS", 0.2)
    g = Builder()
    inputs = [g.info("i", [], np.int64), g.info("more", [], bool), g.info("state", [6])]
    body = g.body(lambda: [g.info(g.Identity("more"), [], bool), g.Tanh("state")], inputs)
    model = g.model(g.Loop("", g.const(True, bool), g.input(6), body=body))
    assert "ran past the limit" in bnfold.verify(model, model).reason


def test_custom_operators():
    library = import_module("onnxruntime_extensions").get_library_path()
    g = Builder()
    halves = g.NegPos(g.bn(g.conv(g.image())), domain="ai.onnx.contrib", outputs=2)
    model = g.model([g.info(halves[0]), g.info(g.bn(g.conv(halves[1])))])
    assert "NegPos" in bnfold.verify(model, model).reason
    assert not bnfold.fold(model, custom_ops=[library]).kept


def test_map_outputs():
    g = Builder()
    y = g.ZipMap(g.Softmax(g.bn(g.dense(g.input(1, 6)))), domain="ai.onnx.ml", classlabels_strings=list("abcdef"))
    scores = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model = g.model(helper.make_value_info(y, helper.make_sequence_type_proto(scores)))
    report = bnfold.fold(model)
    assert not report.kept and report.model.graph.output == model.graph.output
    assert bnfold.verify(model, altered(model)).verdict == "different"
