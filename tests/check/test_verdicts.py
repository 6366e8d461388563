"""Ordinary mistakes of converters are told apart, and rounding is not."""

import numpy as np
import onnx
import pytest
from graphs import Builder, build, conv_bn

import bnfold
from bnfold.check.runtime import Runtime


def log_of(epsilon):
    return lambda g: g.Log(g.Add(g.Relu(g.dense(g.input("batch", 6))), epsilon))


def above(epsilon):
    return lambda g: g.Greater(g.Add(g.Relu(g.dense(g.input("batch", 6))), epsilon), 1e-7)


def one_tiny_channel(factor):
    return lambda g: g.Mul(g.conv(g.image()), np.array([1e4] * 5 + [1e-3 * factor])[:, None, None])


def halved(**settings):
    return lambda g: g.MaxPool(g.input(1, 2, "length"), kernel_shape=[2], strides=[2], **settings)


def pooled_late(ceil_mode):
    """Only where the last row is much of the image does it often hold the maximum."""

    def recipe(g):
        x = g.conv(g.conv(g.input("batch", 6, "height", "width"), strides=[2, 2]), strides=[2, 2])
        return g.GlobalMaxPool(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=ceil_mode))

    return recipe


def clipped(high):
    return lambda g: g.Clip(g.input("batch", 6), 0.0, high)


def behind_offset(factor):
    return lambda g: g.Tanh(g.Mul(g.Sub(g.input("batch", 6), 5000.0), factor))


def padded_with(token):
    return lambda g: g.Where(g.Equal(g.input(1, 8, dtype=np.int64), [token]), 0.0, g.input(1, 8))


def past_limit(factor):
    def recipe(g):
        x = g.input("batch", 6)
        is_past = g.Greater(g.ReduceMean(x, keepdims=0), 1e4)
        return g.If(is_past, then_branch=g.body(lambda: g.Mul(x, factor)), else_branch=g.body(lambda: g.Relu(x)))

    return recipe


MISTAKES = {
    "epsilon before Log": (log_of(1e-10), log_of(1e-5)),
    "epsilon before a threshold": (above(1e-10), above(1e-5)),
    "one tiny channel": (one_tiny_channel(1), one_tiny_channel(1.01)),
    "ceil_mode behind a global maximum": (pooled_late(0), pooled_late(1)),
    "ceil_mode": (halved(ceil_mode=0), halved(ceil_mode=1)),
    "a limit that only pixels reach": (clipped(255.0), clipped(127.0)),
    "a scale behind an offset": (behind_offset(1.0), behind_offset(1.1)),
    "another padding token": (padded_with(50256), padded_with(50257)),
    "a branch for large values": (past_limit(1.0), past_limit(2.0)),
}


@pytest.mark.parametrize(("right", "wrong"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_told_apart(right, wrong):
    right, wrong = build(right), build(wrong)
    assert bnfold.verify(right, right).equivalent
    assert bnfold.verify(right, wrong).verdict == "different"
    assert bnfold.verify(right, wrong, tolerance=1e-3).verdict == "different"


def test_a_mismatch_names_its_channel():
    assert "index 5 of axis 1" in bnfold.verify(*map(build, MISTAKES["one tiny channel"])).reason


def test_dead_and_nearly_dead_channels_raise_no_alarm():
    def recipe(g):
        y = g.bn(g.conv(g.input("batch", 6, 16, 16), outs=64), 64, gamma=[1, 0, 1e-9, 1e-30])
        return g.Relu(g.Sub(y, np.linspace(0, 5, 64)[:, None, None]))

    model = build(recipe)
    report = bnfold.fold(model)
    assert not report.kept and not report.notes
    assert bnfold.verify(model, report.model).equivalent


def test_scores_that_are_all_tiny_raise_no_alarm():
    model = build(lambda g: g.Sigmoid(g.Sub(g.bn(g.dense(g.Tanh(g.input(1, 6)), outs=200), 200), 10.0)))
    assert bnfold.verify(model, bnfold.fold(model).model).equivalent


def test_float16_is_advised_a_tolerance_that_passes():
    def layer(kind):
        return build(lambda g: g.Cast(g.Cast(g.dense(g.input(1, 6), outs=500), to=kind), to=1))

    single, half = layer(onnx.TensorProto.FLOAT), layer(onnx.TensorProto.FLOAT16)
    report = bnfold.verify(single, half)
    assert not report and bnfold.verify(single, half, tolerance=report.passing_tolerance).equivalent


def detector(nudge=0.0, largest=1, box_scale=1.0):
    """Each score comes twice, so `nudge` decides the order of every pair of detections."""

    def recipe(g):
        x = g.input(1, 10, 6)
        scores = g.Add(g.Tile(g.ReduceSum(x, [2], keepdims=0), [1, 2]), nudge * np.arange(20))
        boxes = g.Mul(g.Concat(x, g.Tanh(x), axis=1), box_scale)
        best, order = g.TopK(scores, [20], largest=largest, outputs=2)
        return [best, g.GatherElements(boxes, g.Tile(g.Unsqueeze(order, [2]), [1, 1, 6]), axis=1)]

    return build(recipe)


def test_detections_may_change_places_where_scores_tie():
    report = bnfold.verify(detector(), detector(nudge=1e-6))
    assert report.equivalent and report.worst.error < 1e-4
    assert bnfold.verify(detector(), detector(nudge=1e-6, box_scale=1.01)).verdict == "different"
    assert bnfold.verify(detector(), detector(largest=0)).verdict == "different"


def test_an_output_that_rounding_decides_is_no_proof():
    def recipe(g):
        x = g.input(4, 32)
        for _ in range(80):
            x = g.Sin(g.bn(g.Gemm(x, g.normal(32, 32) * 2), 32))
        return x

    model = build(recipe)
    report = bnfold.verify(model, bnfold.fold(model).model)
    assert report.verdict == "could not verify" and "rounding" in report.reason


def test_a_branch_that_no_sample_reached_is_named():
    def recipe(g):
        x = g.input("batch", 6)
        never = g.Greater(g.ReduceMax(g.Tanh(x), keepdims=0), 2.0)
        return g.If(never, then_branch=g.body(lambda: g.Neg(x)), else_branch=g.body(lambda: g.Relu(x)))

    report = bnfold.verify(build(recipe), build(recipe))
    assert report.equivalent and "no sample reached the then_branch" in report.reason
    assert bnfold.verify(build(past_limit(1.0)), build(past_limit(1.0))).reason is None


def test_inputs_and_outputs_pair_by_position(cli, tmp_path):
    def difference(*names):
        g = Builder()
        g.inputs += [g.info(name, ["batch", 6]) for name in names]
        return g.model([g.Sub(*sorted(names)), g.Relu(names[0])])

    first, renamed, swapped = (
        difference("a", "b"),
        onnx.compose.add_prefix(difference("a", "b"), "_"),
        difference("d", "c"),
    )
    assert "--by-position" in bnfold.verify(first, renamed).reason
    assert bnfold.verify(first, swapped, by_position=True).verdict == "different"
    onnx.save(first, tmp_path / "first.onnx")
    onnx.save(renamed, tmp_path / "renamed.onnx")
    assert cli("verify", "first.onnx", "renamed.onnx", "--by-position").exit_code == 0


def test_a_model_that_fails_only_with_the_optimizer_on_differs(monkeypatch):
    model, other = build(conv_bn), bnfold.fold(build(conv_bn)).model
    start = Runtime._start

    def refusing(runtime, data, options):
        assert not (runtime.optimize and b"BatchNormalization" not in data), "refused"
        return start(runtime, data, options)

    monkeypatch.setattr(Runtime, "_start", refusing)
    assert "with its optimizer on" in bnfold.verify(model, other).reason
    assert bnfold.verify(other, other).equivalent
    assert "broke the model" in bnfold.fold(model).kept[0].detail


def test_a_model_that_gives_other_numbers_only_with_the_optimizer_on_differs(monkeypatch):
    model, other = build(conv_bn), bnfold.fold(build(conv_bn)).model
    start = Runtime._start

    def miscomputing(runtime, data, options):
        if runtime.optimize and b"BatchNormalization" not in data:
            wrong = onnx.load_from_string(data)
            wrong.graph.node[-1].op_type = "Abs"
            data = wrong.SerializeToString()
        return start(runtime, data, options)

    monkeypatch.setattr(Runtime, "_start", miscomputing)
    assert "optimizer on, the first tensor that differs" in bnfold.verify(model, other).reason
    assert bnfold.verify(other, other).equivalent
    assert [kept.name for kept in bnfold.fold(model).kept] == ["bn"]


def test_branches_are_followed_in_a_model_with_large_weights():
    def recipe(g):
        x, flag = g.dense(g.input("batch", 80), 80, 80), g.input(dtype=bool)
        return g.If(flag, then_branch=g.body(lambda: g.bn(g.dense(x, 80))), else_branch=g.body(lambda: g.dense(x, 80)))

    report = bnfold.fold(model := build(recipe))
    assert report.after.batchnorms == 0 and bnfold.verify(model, report.model).equivalent
