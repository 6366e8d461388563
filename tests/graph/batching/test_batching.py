"""--set-shape on a fixed batch. The truth is the original in onnxruntime, and bnfold's own check is off."""

import numpy as np
import pytest
from graphs import build, error, operators, session
from onnx import TensorProto
from random_graphs import random_model
from untidy_graphs import untidy_model

import bnfold
from bnfold.graph.batching import rules
from bnfold.graph.batching.tracker import Layout


def sizes(info):
    return [dim.dim_value or dim.dim_param for dim in info.type.tensor_type.shape.dim]


def opened(model, **options):
    shapes = {x.name: ["batch", *(size or "?" for size in sizes(x)[1:])] for x in model.graph.input}
    return bnfold.fold(model, set_shape=shapes, **{"verify": False} | options).model


def assert_same_as_one_by_one(model, result, count=6):
    rng, before = np.random.default_rng(0), session(model)
    feeds = {
        x.name: np.float32(rng.normal(size=[count, *(d if isinstance(d, int) else 5 for d in x.shape[1:])]))
        for x in before.get_inputs()
    }
    step = before.get_inputs()[0].shape[0]
    parts = [before.run(None, {name: x[i : i + step] for name, x in feeds.items()}) for i in range(0, count, step)]
    for info, got, want in zip(
        result.graph.output, session(result).run(None, feeds), zip(*parts, strict=True), strict=True
    ):
        want = np.concatenate(want, sizes(info).index("batch") if "batch" in sizes(info) else 0)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * np.abs(want).max(), strict=True)


def image(g, b):
    return g.conv(g.input(b, 6, 4, 4))


def tokens(g, b):
    return g.input(b, 5, 8)


def attention(g, b):
    heads = g.Reshape(g.Transpose(tokens(g, b), perm=[1, 0, 2]), [5, b * 2, 4])
    q = g.Transpose(heads, perm=[1, 0, 2])
    bias = np.tile(g.normal(2, 5, 5), (b, 1, 1))
    mixed = g.MatMul(g.Softmax(g.Add(g.MatMul(q, g.Transpose(q, perm=[0, 2, 1])), bias)), q)
    return g.Reshape(g.dense(g.Reshape(g.Transpose(mixed, perm=[1, 0, 2]), [5 * b, 8]), 8, 3), [5, b, 3])


def lstm(g, b):
    x, state = g.Transpose(tokens(g, b), perm=[1, 0, 2]), np.tile(g.normal(1, 1, 3), (1, b, 1))
    return g.LSTM(x, g.normal(1, 12, 8), g.normal(1, 12, 3), "", "", state, state, hidden_size=3, outputs=2)


def computed_target(g, b):
    x = g.conv(g.input(b, 6, "h", "w"))
    return g.Reshape(g.Softmax(g.Reshape(x, [b, 3, -1])), g.Shape(x))


def branches(g, b):
    x = tokens(g, b)
    then, other = g.body(lambda: g.Reshape(x, [b, 40])), g.body(lambda: g.Flatten(g.Neg(x)))
    return g.info(g.If(g.Equal(g.Shape(x, end=1), [b]), then_branch=then, else_branch=other), [b, 40])


def best(g, b):
    x = tokens(g, b)
    _, where = g.TopK(g.ReduceMax(x, [2], keepdims=0), [2], outputs=2)
    return g.GatherElements(x, g.Tile(g.Unsqueeze(where, [2]), [1, 1, 8]), axis=1)


MENDED = {
    "reshape": lambda g, b: g.Reshape(image(g, b), [b, 3, -1]),
    "windows": lambda g, b: g.Reshape(g.Softmax(g.Reshape(image(g, b), [-1, 16])), [b, 96]),
    "computed target": computed_target,
    "class token": lambda g, b: g.Concat(np.tile(g.normal(1, 1, 8), (b, 1, 1)), tokens(g, b), axis=1),
    "resize by two": lambda g, b: g.Resize(image(g, b), "", "", [b, 6, 8, 8], mode="linear"),
    "resize to a size": lambda g, b: g.Resize(image(g, b), "", "", [b, 6, 7, 3], mode="linear"),
    "expand": lambda g, b: g.Expand(g.ReduceMean(tokens(g, b), [1]), [2, b, 3, 8]),
    "slice of the whole batch": lambda g, b: g.Slice(tokens(g, b), [0, 1], [b, 3], [0, 2]),
    "squeeze without axes": lambda g, b: g.Reshape(g.Squeeze(g.GlobalAveragePool(image(g, b))), [b, 6]),
    "divided by its size": lambda g, b: g.Div(x := tokens(g, b), g.Cast(g.Size(x), to=TensorProto.FLOAT)),
    "einsum": lambda g, b: g.Einsum(x := tokens(g, b), x, equation="...ic,...jc->i...j"),
    "lookup": lambda g, b: g.Gather(g.normal(8, 3), g.ArgMax(tokens(g, b), axis=2, keepdims=0)),
    "an output of zeros": lambda g, b: [x := g.Relu(tokens(g, b)), g.ConstantOfShape(g.Shape(x))],
    "a norm's scale for each sample": lambda g, b: g.LayerNormalization(tokens(g, b), np.tile(g.normal(8), (b, 1, 1))),
    "attention": attention,
    "lstm": lstm,
    "if": branches,
    "top k": best,
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", MENDED)
def test_each_sample_gets_what_the_original_gives_it(name, batch):
    model = build(lambda g: MENDED[name](g, batch))
    assert_same_as_one_by_one(model, opened(model))


def one_step(g):
    x = g.Reshape(g.input(1, 8), [1, 1, 8])
    return g.GRU(g.Relu(x), g.normal(1, 9, 8), g.normal(1, 9, 3), hidden_size=3)


FOR_ONE_SAMPLE = {
    "either 1 may be the batch": one_step,
    "flattened whole": lambda g: g.dense(g.Flatten(image(g, 1), axis=0), 96),
    "assignment": lambda g: g.ScatterND(
        x := tokens(g, 1), g.const([[[0, 3], [0, 1]]], np.int64), g.Neg(g.Slice(x, [0], [2], [1]))
    ),
    "flat indexing": lambda g: g.Gather(g.Reshape(tokens(g, 1), [-1]), g.const([[7, -1, 0]], np.int64)),
    "best token": lambda g: g.Gather(
        g.Flatten(x := tokens(g, 1), axis=2), g.ArgMax(g.ReduceMax(x, [2], keepdims=0), axis=1, keepdims=0)
    ),
    "indexing": lambda g: g.GatherND(tokens(g, 1), g.const([[[0, 3], [0, 1]]], np.int64)),
}


@pytest.mark.parametrize("recipe", FOR_ONE_SAMPLE.values(), ids=FOR_ONE_SAMPLE)
def test_what_exporters_write_only_for_a_batch_of_one(recipe):
    model = build(recipe)
    assert_same_as_one_by_one(model, opened(model))


MIXING = {
    "mean": lambda g, x: g.Sub(x, g.ReduceMean(x, name="culprit")),
    "softmax": lambda g, x: g.Softmax(g.Reshape(x, [0, -1]), axis=0, name="culprit"),
    "similarities": lambda g, x: g.MatMul(y := g.Flatten(x), g.Transpose(y), name="culprit"),
    "first sample": lambda g, x: g.Gather(x, g.const(0, np.int64), name="culprit"),
    "reversed": lambda g, x: g.Slice(x, [-1], [-9], [0], [-1], name="culprit"),
    "running sum": lambda g, x: g.CumSum(x, g.const(0, np.int64), name="culprit"),
    "joined": lambda g, x: g.Concat(x, x, axis=0, name="culprit"),
    "as time steps": lambda g, x: g.RNN(x, g.normal(1, 3, 8), g.normal(1, 3, 3), hidden_size=3, name="culprit"),
    "batch statistics": lambda g, x: g.bn(x, 5, training_mode=1, outputs=3, name="culprit")[0],
    "one scale for all": lambda g, x: g.DynamicQuantizeLinear(x, outputs=3, name="culprit")[0],
    "noise": lambda g, x: g.Add(x, g.RandomNormal(shape=[8], name="culprit")),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("recipe", MIXING.values(), ids=MIXING)
def test_a_node_that_would_mix_samples_is_named(recipe, batch):
    with pytest.raises(bnfold.BadInput, match=r"cannot change the batch size: \w+ 'culprit'"):
        opened(build(lambda g: recipe(g, tokens(g, batch))))


def test_a_constant_that_tells_samples_apart_is_refused():
    with pytest.raises(bnfold.BadInput, match="differs for each place in the batch"):
        opened(build(lambda g: g.Add(tokens(g, 2), g.normal(2, 1, 8))))


def test_an_output_with_the_samples_inside_a_later_axis_is_refused():
    with pytest.raises(bnfold.BadInput, match="interleaved in the output"):
        opened(build(lambda g: g.Squeeze(g.Transpose(tokens(g, 1), perm=[1, 0, 2]), [1])))


def test_verification_catches_a_rule_that_lets_samples_mix(monkeypatch):
    monkeypatch.setitem(rules.RULES, "ReduceMean", lambda tracker, node: None)
    with pytest.raises(bnfold.CheckFailed, match="different"):
        opened(build(lambda g: MIXING["mean"](g, tokens(g, 1))), verify=True)
    monkeypatch.setitem(rules.RULES, "Reshape", lambda tracker, node: Layout(0))
    with pytest.raises(bnfold.CheckFailed, match="cannot run"):
        opened(build(lambda g: g.Reshape(tokens(g, 1), [1, 40])), verify=True)


@pytest.mark.parametrize("batch", [1, 2])
def test_verification_accepts_samples_on_a_later_axis(batch):
    assert "LSTM" in operators(opened(build(lambda g: lstm(g, batch)), verify=True))


@pytest.mark.parametrize("seed", range(24))
def test_a_batch_that_was_fixed_opens_again(seed):
    model = random_model(seed)
    fixed = bnfold.fold(model, set_shape=[1 + seed % 2, *sizes(model.graph.input[0])[1:]], verify=False).model
    assert not operators(fixed)["Shape"]
    assert error(model, opened(fixed)) < 2e-5


def test_random_graphs_that_move_the_batch_are_right_or_refused():
    accepted = 0
    for seed in range(40):
        model = untidy_model(seed)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
        try:
            opened(model, verify=True)
        except bnfold.BadInput:
            continue
        accepted += 1
    assert accepted >= 10
