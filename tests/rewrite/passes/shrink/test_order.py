"""1x1 layers beside pools and Resizes."""

import pytest
from graphs import build, error

import bnfold


def image(g):
    return g.input("batch", 6, "height", "width")


def pool(g, x, **settings):
    return g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2], **settings)


def doubled(g, x, mode="nearest"):
    return g.Resize(x, "", [1.0, 1.0, 2.0, 2.0], mode=mode)


def resized_like(g, y, x):
    return g.Resize(y, "", "", g.Concat(g.Slice(g.Shape(y), [0], [2]), g.Shape(x, start=2), axis=0), mode="linear")


def decoder(g):
    """Each stage is projected, enlarged and concatenated, as in SegFormer."""
    x = g.input("batch", 6, 8, 8)
    small = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    parts = g.pointwise(x, outs=24), doubled(g, g.pointwise(small, outs=24), "linear")
    return g.pointwise(g.Concat(*parts, axis=1), ins=48, outs=24)


MOVED = {
    "a pool": ("AveragePool Conv", lambda g: pool(g, g.bn(g.pointwise(image(g), outs=8), 8))),
    "a pool that skips its padding": ("AveragePool Conv", lambda g: pool(g, g.pointwise(image(g)), pads=[1] * 4)),
    "a global pool": ("GlobalAveragePool Conv", lambda g: g.GlobalAveragePool(g.pointwise(image(g)))),
    "a mean over tokens": (
        "ReduceMean Gemm",
        lambda g: g.ReduceMean(g.Add(g.MatMul(g.input("batch", 5, 6), g.normal(6, 8)), g.normal(8)), [1], keepdims=0),
    ),
    "a Resize that shrinks": (
        "Resize Conv",
        lambda g: g.Resize(g.pointwise(g.input(1, 6, 8, 8), outs=8), "", "", [1, 8, 3, 3]),
    ),
    "nearest": ("Conv Resize", lambda g: g.bn(g.pointwise(doubled(g, image(g))))),
    "cubic": ("Conv Resize", lambda g: g.pointwise(doubled(g, image(g), "cubic"), outs=2)),
    "fixed sizes": ("Conv Resize", lambda g: g.pointwise(g.Resize(g.input(1, 6, 3, 3), "", "", [1, 6, 7, 7]), outs=4)),
    "computed sizes": (
        "MaxPool Conv Resize",
        lambda g: g.pointwise(
            resized_like(g, g.MaxPool(x := image(g), kernel_shape=[2, 2], strides=[2, 2]), x), outs=4
        ),
    ),
    "one part of a Concat": (
        "Conv Resize Concat Conv Add",
        lambda g: g.pointwise(g.Concat(g.image(), doubled(g, g.input("batch", 6, 3, 3)), g.image(), axis=1), ins=18),
    ),
    "all parts of a Concat": (
        "Conv Resize Conv Resize Add",
        lambda g: g.pointwise(g.Concat(doubled(g, image(g)), doubled(g, image(g), "linear"), axis=1), ins=12),
    ),
    "and then joined": ("MaxPool Conv Resize Conv Add", decoder),
}
STAYS = {
    "a max pool": lambda g: g.MaxPool(g.pointwise(image(g)), kernel_shape=[2, 2], strides=[2, 2]),
    "a bias and counted padding": lambda g: pool(g, g.pointwise(image(g)), pads=[1] * 4, count_include_pad=1),
    "a pool that keeps the size": lambda g: g.AveragePool(g.pointwise(image(g)), kernel_shape=[3, 3], pads=[1] * 4),
    "a mean over channels": lambda g: g.ReduceMean(g.pointwise(image(g)), [1]),
    "a 3x3": lambda g: g.conv(doubled(g, image(g))),
    "already on the smaller side": lambda g: doubled(g, g.pointwise(pool(g, image(g)))),
    "far more channels to enlarge": lambda g: g.pointwise(doubled(g, image(g), "linear"), outs=96),
    "far more channels to pool": lambda g: pool(g, g.pointwise(g.input(1, 96, 4, 4), ins=96, outs=2)),
    "another reader": lambda g: [y := doubled(g, image(g)), g.pointwise(y)],
}


@pytest.mark.parametrize(("expected", "recipe"), MOVED.values(), ids=MOVED)
def test_moved(expected, recipe):
    report = bnfold.fold(model := build(recipe), verify=False)
    for_sizes = {"Shape", "Slice", "Gather"} | ({"Concat"} if "Concat" not in expected else set())
    assert [node.op_type for node in report.model.graph.node if node.op_type not in for_sizes] == expected.split()
    assert error(model, report.model) < 2e-5
    assert report.layers_reordered and report.after.multiplications < report.before.multiplications
    assert not bnfold.inspect(model, shrink=False).layers_reordered


@pytest.mark.parametrize("recipe", STAYS.values(), ids=STAYS)
def test_stays(recipe):
    assert not bnfold.inspect(build(recipe)).layers_reordered
