"""Passing large weights by gives what protobuf gives."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from graphs import build, error, save

import bnfold
from bnfold.files import wire


def two_layers(g):
    return g.dense(g.Tanh(g.bn(g.dense(g.input("batch", 80), 80, 80), 80)), 80, 100)


def put_together(data):
    proto, weights = parsed = wire.parse(data)
    assert all(weights[each.name].shape == tuple(each.dims) for each in proto.graph.initializer if each.name in weights)
    return parsed.whole()


def test_large_weights_are_views_and_others_stay_inside():
    model = build(two_layers)
    first, second = (tensor for tensor in model.graph.initializer if len(tensor.dims) == 2)
    second.doc_string = "must not be lost"
    weights = wire.parse(data := model.SerializeToString()).weights
    assert list(weights) == [first.name] and np.shares_memory(weights[first.name], np.frombuffer(data, np.uint8))
    assert put_together(data) == model


def test_a_graph_in_two_parts_with_one_name_twice():
    data = build(two_layers).SerializeToString() + build(two_layers, seed=1).SerializeToString()
    assert put_together(data) == onnx.load_from_string(data) and not wire.parse(data).weights


def test_damage_has_the_same_effect_as_on_protobuf():
    rng, whole = np.random.default_rng(0), build(two_layers).SerializeToString()
    names = [whole.rindex(name) for name in (b"w1J", b"w10J", b"x0")]
    for _ in range(1000):
        data = bytearray(whole)
        data[rng.choice([12, *names]) + rng.integers(-12, 12)] = rng.choice([0, 2, 42, 74, 255, rng.integers(256)])
        try:
            wanted = onnx.load_from_string(bytes(data))
        except DecodeError:
            with pytest.raises(DecodeError):
                wire.parse(bytes(data))
        else:
            assert put_together(bytes(data)) == wanted


def test_weights_inside_a_file_that_has_external_ones_too(tmp_path):
    source = save(model := build(two_layers), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=30_000)
    report = bnfold.fold(source, tmp_path / "folded.onnx")
    assert report.after.batchnorms == 0 and error(model, report.output) < 1e-5
