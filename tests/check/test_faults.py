"""Faults seeded into real folds: each is caught, left out and reported, and the rest is delivered."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import build, error, save

import bnfold
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.algebra.window import Window
from bnfold.rewrite.passes.merge import layers as merge
from bnfold.rewrite.propagate.rules.base import RULES

VICTIM = 5  # the faults hit the one BatchNorm with this many channels


def network(middle):
    """Ends in a head that is saturated, so that the outputs show nothing."""

    def recipe(g):
        x = g.Tanh(g.bn(g.conv(g.input("batch", 6, VICTIM, VICTIM), outs=VICTIM + 1), name="first"))
        x = g.Tanh(middle(g, g.Tanh(g.conv(x, outs=VICTIM))))
        logits = g.bn(g.conv(x, ins=VICTIM), name="last")
        return g.Sigmoid(g.Sub(logits, 1e4 * np.ones((6, VICTIM, VICTIM)) + g.normal(6, VICTIM, VICTIM)))

    return build(recipe)


def after_conv(g, x):
    return g.bn(g.conv(x, ins=VICTIM, outs=VICTIM), VICTIM, epsilon=0.01, name="victim")


def spoil_after(change):
    def seed(patch):
        after = Linear.after
        patch.setattr(
            Linear,
            "after",
            lambda layer, step: (change if layer.outputs == VICTIM else lambda old, new: new)(
                layer, after(layer, step)
            ),
        )

    return seed


def ignore_epsilon(patch):
    of = Norm.of
    patch.setattr(
        Norm, "of", lambda g, b, m, v, epsilon, axis: of(g, b, m, v, 0 if g.size == VICTIM else epsilon, axis)
    )


def spoil_merges(patch):
    total = merge.total
    patch.setattr(merge, "total", lambda layers, window: total(layers[:-1], window))


FAULTS = {
    "epsilon ignored": (after_conv, ignore_epsilon),
    "bias dropped": (after_conv, spoil_after(lambda old, new: replace(new, bias=new.bias - old.bias * new.out_scale))),
    "one channel off by 1%": (
        after_conv,
        spoil_after(lambda old, new: replace(new, out_scale=new.out_scale * [1, 1, 1.01, 1, 1])),
    ),
    "wrong axis": (
        lambda g, x: g.bn(g.Transpose(g.conv(x, ins=VICTIM, outs=VICTIM), perm=[0, 2, 1, 3]), VICTIM, name="victim"),
        lambda patch: patch.setitem(RULES, "Transpose", RULES["Cast"]),
    ),
    "shift into a padded conv": (
        lambda g, x: g.conv(g.bn(x, VICTIM, name="victim"), ins=VICTIM, outs=VICTIM),
        lambda patch: patch.setattr(Window, "is_padded", False),
    ),
    "branch lost in a merge": (
        lambda g, x: g.Add(g.conv(x, ins=VICTIM, outs=VICTIM), g.bn(x, VICTIM, name="victim")),
        spoil_merges,
    ),
}


@pytest.mark.parametrize(("middle", "seed_fault"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_rewrite_is_left_out(monkeypatch, middle, seed_fault):
    model = network(middle)
    assert not bnfold.fold(model).notes
    seed_fault(monkeypatch)
    report = bnfold.fold(model)
    assert [kept.name for kept in report.kept] == ["victim"]
    assert len(report.notes) == 1 and "failed its check" in report.notes[0]
    for each in (model, report.model):
        each.graph.output[0].name = each.graph.node[-1].input[0]
    assert error(model, report.model) < 1e-6


@pytest.mark.parametrize(("middle", "seed_fault"), FAULTS.values(), ids=FAULTS)
def test_verify_catches_an_unchecked_faulty_fold(monkeypatch, middle, seed_fault):
    model = build(lambda g: g.Softmax(middle(g, g.Tanh(g.input("batch", VICTIM, VICTIM, VICTIM))), axis=1))
    seed_fault(monkeypatch)
    assert bnfold.verify(model, bnfold.fold(model, verify=False).model).verdict == "different"


def test_require_all_counts_what_was_left_out(cli, monkeypatch, tmp_path):
    ignore_epsilon(monkeypatch)
    assert cli("fold", save(network(after_conv), tmp_path / "m.onnx"), "--require-all").exit_code == 1
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
