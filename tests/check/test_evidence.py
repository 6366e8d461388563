"""Every output needs evidence, and inputs are drawn as the model expects them."""

import numpy as np
import onnx
import pytest
from graphs import build

import bnfold
from bnfold.check.runtime import Session


def tied_queries(factor=1.0, k=20):
    """RT-DETR in small: the scores differ by less than rounding, and a decoder mixes the queries that they select."""

    def recipe(g):
        x = g.Tanh(g.input(1, 400, 6))
        scores = g.bn(g.Reshape(g.MatMul(x, 1e-6 * g.normal(6, 1)), [1, 1, 400]), 1)
        _, chosen = g.TopK(g.Flatten(g.Sub(scores, 4.6)), [k], outputs=2)
        queries = g.Add(g.Gather(x, g.Reshape(chosen, [-1]), axis=1), g.normal(k, 6))
        mixed = g.MatMul(g.Softmax(g.MatMul(queries, g.Transpose(queries, perm=[0, 2, 1]))), queries)
        return g.MatMul(mixed, factor * g.normal(6, 4))

    return build(recipe)


def nothing_detected(factor=1.0):
    def recipe(g):
        x = g.Tanh(g.input(30, 6))
        boxes = g.Unsqueeze(g.bn(g.dense(x, outs=4), 4), [0])
        scores = g.Sigmoid(g.Sub(g.Reshape(g.dense(x, outs=1), [1, 1, 30]), 9.0))
        kept = g.NonMaxSuppression(boxes, scores, [10], [0.45], [0.25])
        return g.Mul(g.Gather(boxes, g.Gather(kept, g.const(2, np.int64), axis=1), axis=1), 640 * factor)

    return build(recipe)


def padded_with_zeros(factor=1.0):
    def recipe(g):
        x = g.bn(g.dense(g.Tanh(g.input("batch", 6))))
        is_kept = g.Cast(g.Greater(x, 50.0), to=1)
        return [g.Mul(g.Mul(x, is_kept), 640 * factor), g.Tanh(x)]

    return build(recipe)


@pytest.mark.parametrize("detector", [tied_queries, nothing_detected, padded_with_zeros])
def test_the_nodes_after_a_selection_are_compared(detector):
    model, folded = detector(), bnfold.fold(detector())
    report = bnfold.verify(model, folded.model)
    assert report.equivalent and report.worst.error < 1e-3 and "with both models reading" in report.reason
    assert folded.verification.worst.error < 1e-3 and not folded.kept
    for factor in (0, 1.01):
        faulty = bnfold.fold(detector(factor), verify=False).model
        assert bnfold.verify(model, faulty).verdict == "different"


def test_selections_are_paired_without_their_names():
    renamed = onnx.compose.add_prefix(nothing_detected(), "their_")
    assert bnfold.verify(nothing_detected(), renamed, by_position=True).equivalent


def test_one_good_output_does_not_vouch_for_a_dead_one():
    def model(factor):
        return build(lambda g: [g.Tanh(x := g.image()), g.Mul(g.Relu(g.Neg(g.Abs(x))), factor, name="dead")])

    report = bnfold.verify(model(1.0), model(2.0))
    assert report.verdict == "could not verify" and f"'{model(1.0).graph.output[1].name}' was constant" in report.reason


@pytest.fixture
def fed(monkeypatch):
    """All the arrays that each input is fed."""
    seen, run = {}, Session.run

    def recording(session, feeds, *rest):
        for name, array in feeds.items():
            seen.setdefault(name, []).append(array)
        return run(session, feeds, *rest)

    monkeypatch.setattr(Session, "run", recording)
    return seen


MASKS = {
    "integers": (np.int64, lambda g, mask: g.Mul(g.Sub(1.0, g.Cast(mask, to=1)), np.finfo(np.float32).min)),
    "floats": (np.float32, lambda g, mask: g.Mul(g.Sub(mask, 1.0), 1e38)),
    "flags": (np.uint8, lambda g, mask: g.Where(g.Cast(mask, to=9), 0.0, -np.inf)),
}


@pytest.mark.parametrize(("dtype", "bias"), MASKS.values(), ids=MASKS)
def test_an_attention_mask_holds_zeros_and_ones(fed, dtype, bias):
    def recipe(g):
        x, mask = g.input("batch", "tokens", 6), g.Unsqueeze(g.input("batch", "tokens", dtype=dtype), [1])
        return g.MatMul(g.Softmax(g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), bias(g, mask))), x)

    assert bnfold.verify(build(recipe), build(recipe)).equivalent
    assert {number for mask in fed["x1"] for number in mask.flat} == {0, 1}
    assert all(mask.any(axis=-1).all() for mask in fed["x1"])


SIZES = {
    "a zoom": lambda g, x: g.Resize(x, "", g.Concat([1.0, 1.0], g.input(2), axis=0)),
    "bytes": lambda g, x: g.Tile(x, g.Concat([1, 1], g.Cast(g.input(2, dtype=np.uint8), to=7), axis=0)),
    "a rate": lambda g, x: g.Tile(x, g.Concat([1, 1], g.Cast(g.Ceil(g.Mul(g.input(2), 1.5)), to=7), axis=0)),
}


@pytest.mark.parametrize("resized", SIZES.values(), ids=SIZES)
def test_an_input_that_sets_a_size_is_small_and_positive(fed, resized):
    assert not bnfold.fold(build(lambda g: resized(g, g.bn(g.conv(g.image()))))).kept
    assert all(1 <= sizes.min() <= sizes.max() < 10 for sizes in fed["x1"])


def test_an_input_of_length_zero_is_fed_empty():
    model = build(lambda g: g.bn(g.conv(g.Concat(g.input(1, 6, 0, 6), g.input(1, 6, 6, 6), axis=2))))
    assert bnfold.fold(model).verification.input_shapes[0]["x0"] == (1, 6, 0, 6)


def test_a_global_maximum_does_not_hide_a_fault():
    def model(slope):
        return build(lambda g: g.dense(g.Flatten(g.GlobalMaxPool(g.LeakyRelu(g.input(1, 6, 32, 32), alpha=slope)))))

    assert bnfold.verify(model(0.1), model(0.2)).verdict == "different"
