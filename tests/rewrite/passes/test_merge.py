import pytest
from graphs import BN, MIXED, Builder, error, folded, left

import bnfold


def branch(g, x, kernel, **settings):
    return g.bn(g.conv(x, kernel, bias=False, **settings), gamma=MIXED)


def block(g, x, *kernels, identity=False, **settings):
    total, *rest = [branch(g, x, kernel, **settings) for kernel in kernels] + ([g.bn(x)] if identity else [])
    for term in rest:
        total = g.Add(total, term)
    return total


def open_image(g):
    return g.input("batch", 6, "height", "width")


def diverse(g):
    """The Diverse Branch Block, with its padding on the first layer of each chain."""
    x = open_image(g)
    chain = branch(g, branch(g, x, [1, 1], pads=[1] * 4), [3, 3], pads=[0] * 4)
    pooled = g.bn(g.AveragePool(branch(g, x, [1, 1], pads=[1] * 4), kernel_shape=[3, 3]))
    return g.Sum(block(g, x, [3, 3], [1, 1]), chain, pooled)


def transposed(g):
    x = g.image()
    return g.Sub(*(g.bn(g.ConvTranspose(x, g.normal(6, 6, 2, 2), strides=[2, 2])) for _ in range(2)))


MERGES = {
    "repvgg": ("Conv", lambda g: block(g, open_image(g), [3, 3], [1, 1], identity=True)),
    "strided": ("Conv", lambda g: block(g, open_image(g), [3, 3], [1, 1], strides=[2, 2])),
    "grouped": ("Conv", lambda g: block(g, g.image(), [3, 3], [3, 3], [1, 1], identity=True, group=3)),
    "other groups": ("Conv", lambda g: g.Add(branch(g, x := g.image(), [3, 3]), branch(g, x, [3, 3], group=6))),
    "asymmetric first": ("Conv", lambda g: block(g, g.image(), [1, 3], [3, 1], [3, 3])),
    "dilated": (
        "Conv",
        lambda g: g.Add(branch(g, x := g.image(), [3, 3], dilations=[2, 2], pads=[2] * 4), branch(g, x, [1, 1])),
    ),
    "off centre": ("Conv", lambda g: g.Add(branch(g, x := g.image(), [3, 3], pads=[2, 2, 0, 0]), branch(g, x, [1, 1]))),
    "same padding": ("Conv", lambda g: block(g, g.image(), [3, 3], [1, 1], strides=[2, 2], auto_pad="SAME_UPPER")),
    "same padding of open size": (
        "Conv",
        lambda g: block(g, open_image(g), [3, 3], [3, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
    ),
    "explicit padding": (
        "Conv",
        lambda g: g.Add(branch(g, g.Pad(x := g.image(), [0, 0, 1, 1] * 2), [3, 3], pads=[0] * 4), g.bn(x)),
    ),
    "a slice of everything": (
        "Conv",
        lambda g: g.Add(g.Slice(block(g, x := g.image(), [3, 3]), [0], [6], [1]), g.bn(x)),
    ),
    "1d": ("Conv", lambda g: block(g, g.input("batch", 6, "time"), [5], [3], identity=True)),
    "3d": ("Conv", lambda g: block(g, g.input(1, 6, 3, 3, 3), [3, 3, 3], [1, 1, 1], identity=True)),
    "transposed": ("ConvTranspose", transposed),
    "scaled difference": (
        "Conv",
        lambda g: g.Add(x := g.image(), g.Mul(g.Sub(block(g, x, [3, 3]), g.bn(x)), g.normal(6, 1, 1))),
    ),
    "batchnorm after": ("Conv", lambda g: g.bn(g.Sub(x := g.image(), block(g, x, [3, 3])))),
    "average pool": (
        "Conv",
        lambda g: g.Add(
            block(g, x := g.image(), [3, 3]), g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
        ),
    ),
    "diverse": ("Conv", diverse),
    "dense": ("Gemm", lambda g: g.Add(g.bn(g.dense(x := g.input("batch", 6))), g.bn(x))),
    "tokens": ("Add MatMul", lambda g: g.Add(x := g.input(2, 5, 6), g.Add(g.MatMul(x, g.normal(6, 6)), g.normal(6)))),
    "batchnorms alone": (BN, lambda g: g.Add(g.bn(x := g.image()), g.bn(x))),
    "around a stranger": (
        "Conv Sub Tanh",
        lambda g: g.Add(g.Sub(block(g, x := g.image(), [3, 3]), g.Tanh(x)), g.bn(x)),
    ),
    "within a long sum": (
        "Conv Sum",
        lambda g: g.Sum(g.conv(x := g.image()), g.image(), g.conv(x), g.image(), g.image()),
    ),
    "beside a constant": (
        "Conv",
        lambda g: g.Sum(g.conv(x := g.image()), g.normal(6, 1, 1), g.Neg(g.Dropout(g.conv(x)))),
    ),
    "padded pool": (
        "Conv",
        lambda g: g.Add(g.conv(x := g.image()), g.bn(g.AveragePool(g.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[3, 3]))),
    ),
    "only those that pay": ("Add Conv Conv", lambda g: block(g, g.image(), [1, 5], [5, 1], [1, 1])),
}

APART = {
    "a cross": lambda g: block(g, g.image(), [1, 7], [7, 1]),
    "dense 1x1 beside depthwise": lambda g: g.Add(block(g, x := g.image(), [1, 1]), block(g, x, [3, 3], group=6)),
    "an activation": lambda g: g.Add(block(g, x := g.image(), [3, 3]), g.Relu(block(g, x, [1, 1]))),
    "a branch that is read": lambda g: [y := block(g, x := g.image(), [3, 3]), g.Add(y, block(g, x, [1, 1]))],
    "a slice that reverses": lambda g: g.Add(g.Slice(block(g, x := g.image(), [3, 3]), [-1], [-9], [1], [-1]), g.bn(x)),
    "pools alone": lambda g: g.Sub(
        g.AveragePool(x := g.image(), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1), x
    ),
    "a broadcast": lambda g: g.Add(block(g, x := g.image(), [3, 3]), block(g, x, [6, 6], pads=[0] * 4)),
    "same padding that depends on the size": lambda g: block(
        g, open_image(g), [3, 3], [1, 1], strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    "a bias before padding": lambda g: g.Add(branch(g, branch(g, x := g.image(), [1, 1]), [3, 3]), block(g, x, [3, 3])),
    "a pool that skips its padding": lambda g: g.Add(
        block(g, x := g.image(), [3, 3]), g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4)
    ),
}


@pytest.mark.parametrize(("remains", "recipe"), MERGES.values(), ids=MERGES)
def test_merges(remains, recipe):
    assert left(folded(recipe)) == remains


@pytest.mark.parametrize("recipe", APART.values(), ids=APART)
def test_stays_apart(recipe):
    assert folded(recipe).layers_merged == 0


def test_a_merged_kernel_keeps_its_dilation():
    (weight, _) = folded(MERGES["dilated"][1]).model.graph.initializer
    assert weight.dims == [6, 6, 3, 3]


def test_counts_and_no_merge():
    recipe = MERGES["repvgg"][1]
    report = folded(recipe)
    assert (report.layers_merged, {outcome.action for outcome in report.batchnorms}) == (2, {"merged"})
    assert left(folded(recipe, merge=False)) == f"Add Add {BN} Conv Conv"


def test_sizes_noted_in_the_file_are_not_trusted():
    g = Builder()
    x = g.Gelu(open_image(g), domain="com.microsoft")
    model = g.model(block(g, x, [3, 3], [1, 1], strides=[2, 2], auto_pad="SAME_UPPER"))
    model.graph.value_info.append(g.info(x, [1, 6, 8, 8]))
    result = bnfold.fold(model, verify=False).model
    for each in (model, result):
        del each.graph.value_info[:]
    assert error(model, result, size=7) < 2e-5
