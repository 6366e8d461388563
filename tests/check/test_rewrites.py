"""No rewrite is written unchecked, and none is blamed for another's fault."""

import tracemalloc
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from graphs import BN, Builder, build, conv_bn, error, operators

import bnfold
from bnfold.algebra.linear import Linear
from bnfold.check.runtime import Runtime, Session
from bnfold.check.user_inputs import read_arrays


def test_a_rewrite_in_a_branch_that_no_sample_reaches_is_left_out():
    def recipe(g):
        x = g.input("batch", 6)
        never = g.Greater(g.ReduceMax(g.Tanh(x), keepdims=0), 2.0)
        then, otherwise = (g.body(lambda name=name: g.bn(g.dense(x), name=name)) for name in ("never", "always"))
        return g.If(never, then_branch=then, else_branch=otherwise)

    (kept,) = bnfold.fold(build(recipe)).kept
    assert kept.name == "never" and "no sample reached" in kept.detail


@pytest.mark.parametrize(("trips", "stay"), [(0, 1), (2, 0)])
def test_a_loop_must_run_for_its_body_to_be_rewritten(trips, stay):
    g = Builder()
    inputs = [g.info("i", [], np.int64), g.info("more", [], bool), g.info("state", [1, 6])]
    body = g.body(lambda: [g.info(g.Identity("more"), [], bool), g.Tanh(g.bn(g.dense("state")))], inputs)
    model = g.model(g.info(g.Loop(g.const(trips, np.int64), g.const(True, bool), g.input(1, 6), body=body)))
    assert len(bnfold.fold(model).kept) == stay


def test_one_fault_among_many_rewrites_in_a_branch_is_found(monkeypatch):
    def chain(g, x):
        for ins, outs in zip([6, 6, 6, 5, 6, 6, 6], [6, 6, 5, 6, 6, 6, 6], strict=True):
            x = g.Tanh(g.bn(g.dense(x, ins, outs), outs, name="victim" if outs == 5 else None))
        return x

    def recipe(g):
        x = g.input("batch", 6)
        return g.If(g.input(dtype=bool), then_branch=g.body(lambda: chain(g, x)), else_branch=g.body(lambda: g.Relu(x)))

    after = Linear.after
    monkeypatch.setattr(
        Linear, "after", lambda old, step: replace(new := after(old, step), bias=new.bias + (old.outputs == 5))
    )
    report = bnfold.fold(model := build(recipe))
    assert [kept.name for kept in report.kept] == ["victim"] and error(model, report.model) < 1e-5


def test_memory_does_not_follow_depth(monkeypatch):
    """tracemalloc sees only numpy's own arrays, so each result is copied into one."""

    def peak(depth):
        def recipe(g):
            x = g.input(1, 4, 128, 128)
            for _ in range(depth):
                x = g.Tanh(g.bn(g.pointwise(x, ins=4, outs=4), 4))
            return x

        model = build(recipe)
        tracemalloc.start()
        assert not bnfold.fold(model).kept
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *args: {name: array.copy() for name, array in run(*args).items()})
    monkeypatch.setattr("bnfold.check.rewrites.partitions._PARTITION_NUMBERS", 2**20)
    monkeypatch.setattr("bnfold.check.baseline._AHEAD_NUMBERS", 2**20)
    assert peak(24) < 1.3 * peak(8)


@pytest.mark.parametrize("numbers", [0, 2**14, 2**16, 2**25])
def test_the_verdict_does_not_depend_on_how_far_the_original_ran_ahead(monkeypatch, numbers):
    """Thirty layers amplify rounding, so the noise experiment has a say."""

    def recipe(g):
        x = g.input(1, 16, 16, 16)
        for _ in range(30):
            x = g.Sin(g.bn(g.pointwise(x, ins=16, outs=16), 16, gamma=1.8))
        return x

    model = build(recipe)
    monkeypatch.setattr("bnfold.check.baseline._AHEAD_NUMBERS", 0)
    expected = bnfold.fold(model).verification
    monkeypatch.setattr("bnfold.check.baseline._AHEAD_NUMBERS", numbers)
    assert bnfold.fold(model).verification == expected and "amplifies rounding" in expected.reason


def test_dynamic_sizes_do_not_split_a_small_model_into_many_sessions(monkeypatch):
    def recipe(g):
        x = g.conv(g.input("batch", 6, "height", "width"), outs=512, strides=[32, 32])
        for _ in range(12):
            x = g.Tanh(g.bn(g.conv(x, ins=512, outs=512, group=512), 512))
        return x

    sessions, start = [], Runtime._start
    monkeypatch.setattr(Runtime, "_start", lambda *args: sessions.append(None) or start(*args))
    assert not bnfold.fold(build(recipe)).kept
    assert len(sessions) < 12


def test_an_output_path_that_is_not_unicode_is_checked_too(tmp_path):
    assert bnfold.fold(build(conv_bn), tmp_path / "caf\udce9.ort").after.batchnorms == 0


def test_a_sequence_may_span_partitions(monkeypatch):
    def recipe(g):
        parts = g.SplitToSequence(g.bn(g.conv(g.image())), axis=2)
        first, second = (g.bn(g.conv(g.SequenceAt(parts, g.const(n, np.int64)))) for n in range(2))
        return g.Mul(first, second)

    monkeypatch.setattr("bnfold.check.rewrites.partitions._PARTITION_NUMBERS", 1)
    monkeypatch.setattr("bnfold.check.baseline._AHEAD_NUMBERS", 1)
    report = bnfold.fold(build(recipe))
    assert not report.kept and not report.notes


def test_an_original_that_is_too_old_to_load_is_checked_as_converted():
    model = build(lambda g: g.bn(g.conv(g.input(1, 6, 6, 6)), is_test=1), opset=6, ir_version=3)
    model.graph.input.extend(Builder().info(weight.name, weight.dims) for weight in model.graph.initializer)
    report = bnfold.fold(model, opset=13)
    assert report.verification.equivalent and not operators(report.model)[BN]
    assert any("cannot load opset 6" in note for note in report.notes)


def test_an_undefined_result_of_a_branch_is_no_fault_of_ours():
    g = Builder()
    x, flag = g.input(1, 6), g.input(dtype=bool)
    branch = g.body(lambda: g.bn(g.dense(x)))
    model = g.model(g.If(flag, then_branch=branch, else_branch=g.body(lambda: g.Relu(x))))
    model.graph.node[0].attribute[0].g.output[0].name = "nowhere"
    with pytest.raises((bnfold.BadInput, bnfold.CouldNotVerify)):
        bnfold.fold(model)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_in_a_file_of_inputs_is_bad_input(tmp_path, save):
    save(path := tmp_path / "inputs.npz", x0=(array := np.arange(6, dtype=np.float32)))
    whole = path.read_bytes()
    flipped = (
        whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :] for at in range(len(whole)) for bits in (1, 255)
    )
    for data in (*flipped, *(whole[:end] for end in range(0, len(whole), 7))):
        path.write_bytes(data)
        with suppress(bnfold.BadInput):
            assert [stored.tolist() for stored in read_arrays(path).values()] == [array.tolist()]
    path.write_bytes(whole[:-30])
    with pytest.raises(bnfold.BadInput, match="plain arrays"):
        bnfold.fold(build(conv_bn), inputs=path)
