"""A BatchNorm that arrives as Mul and Add is counted and explained, and other arithmetic is not."""

import pytest
from graphs import build, folded

import bnfold


def mul_add(g, x, shape=(6, 1, 1)):
    return g.Add(g.Mul(x, g.positive(*shape)), g.normal(*shape))


def in_full(g, x):
    return mul_add(g, g.Div(g.Sub(x, g.normal(6, 1, 1)), g.positive(6, 1, 1)))


def layer_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [1]))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), [1]), 1e-5)))


def group_norm(g, x):
    grouped = g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), g.positive(2), g.normal(2))
    return g.Reshape(grouped, [0, 6, 6, 6])


ACTIONS = {
    "after a layer": (lambda g: mul_add(g, g.conv(g.image())), ["folded"]),
    "all four steps": (lambda g: in_full(g, g.conv(g.image())), ["folded"]),
    "twice": (lambda g: g.Tanh(mul_add(g, g.Tanh(mul_add(g, g.conv(g.image()))))), ["folded", "kept"]),
    "left as a bias": (lambda g: mul_add(g, g.MatMul(g.input(2, 6, 6), g.normal(6, 6)), [6]), ["folded"]),
    "in a branch": (lambda g: g.Add(g.conv(x := g.image()), mul_add(g, x)), ["merged"]),
    "after SiLU": (lambda g: mul_add(g, g.Mul(x := g.image(), g.Sigmoid(x))), ["kept"]),
    "scalars": (lambda g: mul_add(g, g.conv(g.image()), ()), []),
    "input normalization": (lambda g: g.Div(g.Sub(g.image(), g.normal(6, 1, 1)), g.positive(6, 1, 1)), []),
    "LayerNorm": (lambda g: mul_add(g, layer_norm(g, g.image())), []),
    "GroupNorm": (lambda g: mul_add(g, group_norm(g, g.image())), []),
    "Caffe's Scale": (lambda g: mul_add(g, g.bn(g.conv(g.image()))), ["folded"]),
}


@pytest.mark.parametrize(("recipe", "actions"), ACTIONS.values(), ids=ACTIONS)
def test_what_is_counted(recipe, actions):
    report = folded(recipe)
    assert [outcome.action for outcome in report.batchnorms] == actions
    assert (report.before.batchnorms, report.after.batchnorms) == (len(actions), actions.count("kept"))


def test_one_that_stays_in_part_has_a_reason_but_passes_require_all():
    (kept,) = bnfold.fold(build(lambda g: g.conv(mul_add(g, g.Tanh(g.image())))), require_all=True).kept
    assert kept.name.startswith("mul") and kept.spelled_out and "pads its input" in kept.detail
