"""Layers in a row."""

import pytest
from graphs import folded, left


def image(g):
    return g.input("batch", 6, "height", "width")


def up(g, x=None, kernel=(3, 3), **settings):
    return g.conv(x or image(g), kernel, outs=48, **settings)


def down(g, x, kernel=(1, 1), **settings):
    return g.conv(x, kernel, ins=48, **settings)


JOINED = {
    "then 1x1": ("Conv", lambda g: down(g, g.bn(up(g, strides=[2, 2]), 48))),
    "1x1 without a bias first": ("Conv", lambda g: down(g, up(g, kernel=(1, 1), bias=False, strides=[2, 1]), (3, 3))),
    "two 3x3": ("Conv", lambda g: down(g, up(g), (3, 3), pads=[0] * 4)),
    "strided and dilated": (
        "Conv",
        lambda g: down(
            g, up(g, strides=[2, 1], dilations=[1, 2]), (2, 2), pads=[0] * 4, strides=[1, 2], dilations=[1, 2]
        ),
    ),
    "a row, then a column": ("Conv", lambda g: down(g, up(g, kernel=(1, 3), bias=False), (3, 1))),
    "three": ("Conv", lambda g: down(g, g.conv(up(g, kernel=(1, 1), bias=False), ins=48, outs=48))),
    "grouped": ("Conv", lambda g: down(g, up(g, group=6), group=2)),
    "same padding": ("Conv", lambda g: down(g, up(g, strides=[2, 2], auto_pad="SAME_UPPER"))),
    "after a transposed conv": (
        "ConvTranspose",
        lambda g: down(g, g.ConvTranspose(image(g), g.normal(6, 48, 3, 3), strides=[2, 2])),
    ),
    "before a transposed conv": (
        "ConvTranspose",
        lambda g: g.ConvTranspose(up(g, kernel=(1, 1), bias=False), g.normal(48, 6, 3, 3), strides=[2, 2]),
    ),
    "dense": ("Gemm", lambda g: g.dense(g.bn(g.dense(g.input("batch", 6), 6, 48), 48), 48)),
    "tokens": (
        "Add MatMul",
        lambda g: g.Add(
            g.MatMul(g.Add(g.MatMul(g.input(2, 5, 6), g.normal(6, 48)), g.normal(48)), g.normal(48, 6)), g.normal(6)
        ),
    ),
}
APART = {
    "a bottleneck": lambda g: up(g, down(g, g.input(1, 48, 4, 4)), (1, 1)),
    "depthwise separable": lambda g: up(g, g.conv(image(g), group=6), (1, 1)),
    "a bias before padding": lambda g: down(g, up(g, kernel=(1, 1)), (3, 3)),
    "padding between two 3x3": lambda g: down(g, up(g, bias=False), (3, 3)),
    "padding that adds positions": lambda g: g.pointwise(
        g.pointwise(g.image(), bias=False), group=6, pads=[2, 2, 2, 2]
    ),
    "another reader": lambda g: [y := up(g), down(g, y)],
    "an activation": lambda g: down(g, g.Relu(up(g))),
    "another axis": lambda g: g.MatMul(g.conv(g.image()), g.normal(6, 6)),
}


@pytest.mark.parametrize(("remains", "recipe"), JOINED.values(), ids=JOINED)
def test_joined(remains, recipe):
    report = folded(recipe)
    assert left(report) == remains and report.layers_joined
    assert report.after.multiplications < report.before.multiplications
    assert not folded(recipe, shrink=False).layers_joined


@pytest.mark.parametrize("recipe", APART.values(), ids=APART)
def test_stays_apart(recipe):
    assert not folded(recipe).layers_joined
