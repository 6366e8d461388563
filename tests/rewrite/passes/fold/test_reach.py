"""Transforms that have to travel, and maps that are written as arithmetic."""

import numpy as np
import onnx
import pytest
from graphs import BN, MIXED, build, folded, left, operators, session

import bnfold


def stranded(g, **settings):
    """A BatchNorm that cannot go backward."""
    return g.bn(g.Tanh(g.image()), **{"gamma": MIXED} | settings)


def pre_activation(g, gamma=None):
    stream = g.conv(g.image())
    for _ in range(3):
        stream = g.Add(stream, g.conv(g.Relu(g.bn(stream, gamma=gamma))))
    return g.conv(g.Relu(g.bn(stream, gamma=gamma)))


def tokens(g):
    y = g.MatMul(g.input("batch", "tokens", 6), g.normal(6, 6))
    return g.Tanh(g.Reshape(g.bn(g.Flatten(y, axis=2)), g.Shape(y)))


def shuffled(g):
    y = g.Transpose(g.Reshape(g.conv(g.input("batch", 6, "h", 4)), [0, 2, 3, -1, 4]), perm=[0, 2, 1, 3, 4])
    return g.bn(g.Reshape(y, [0, 6, -1, 4]))


def viewed_by_batch(g):
    y = stranded(g)
    batch = g.Unsqueeze(g.Gather(g.Shape(y), g.const(0, np.int64)), [0])
    return g.dense(g.Reshape(y, g.Concat(batch, [-1], axis=0)), 216)


def across_batch(g, move):
    """As TensorFlow's dilated convolutions are exported."""
    y = g.Transpose(g.conv(g.input(4, 6, 6, 6)), perm=[1, 0, 2, 3])
    return g.bn(g.Transpose(move(y, blocksize=2), perm=[1, 0, 2, 3]))


def hard_swish(g, x):
    return g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)


FOLDS = {
    "before a conv": ("Conv Tanh", lambda g: g.conv(stranded(g), pads=[0] * 4, group=2)),
    "zero gamma before a conv": ("Conv Tanh", lambda g: g.pointwise(stranded(g, gamma=[0, 1e-30, 1]))),
    "after an activation": (
        "Gemm Gemm Relu",
        lambda g: g.dense(g.bn(g.Relu(g.dense(g.input("batch", 6))), gamma=MIXED)),
    ),
    "before a head": (
        "Flatten Gemm GlobalAveragePool Tanh",
        lambda g: g.dense(g.Flatten(g.GlobalAveragePool(stranded(g)))),
    ),
    "before reflect padding": (
        "Conv Pad Tanh",
        lambda g: g.conv(g.Pad(stranded(g), [0, 0, 1, 1] * 2, mode="reflect"), pads=[0] * 4),
    ),
    "after a max pool": ("Conv MaxPool", lambda g: g.bn(g.MaxPool(g.conv(g.image()), kernel_shape=[2, 2]))),
    "after a concat": (
        "Concat Conv Conv",
        lambda g: g.bn(g.Concat(g.conv(g.image(), outs=2), g.conv(g.image(), outs=4), axis=1)),
    ),
    "after a difference": ("Conv Conv Sub", lambda g: g.bn(g.Sub(g.conv(g.image()), g.conv(g.image())))),
    "after a pixel shuffle": (
        "Conv DepthToSpace",
        lambda g: g.bn(g.DepthToSpace(g.conv(g.image(), outs=24), blocksize=2)),
    ),
    "after space to batch": ("Conv SpaceToDepth Transpose Transpose", lambda g: across_batch(g, g.SpaceToDepth)),
    "before space to depth": (
        "Conv SpaceToDepth Tanh",
        lambda g: g.pointwise(g.SpaceToDepth(stranded(g), blocksize=2), ins=24),
    ),
    "after batch to space": ("Conv DepthToSpace Transpose Transpose", lambda g: across_batch(g, g.DepthToSpace)),
    "before a slice from before the front": (
        "Conv Slice Tanh",
        lambda g: g.pointwise(g.Slice(stranded(g), [-9], [-(2**63)], [1], [-1]), ins=1),
    ),
    "after a channel shuffle": ("Conv Reshape Reshape Transpose", shuffled),
    "before a computed view": ("Gemm Reshape Tanh", viewed_by_batch),
    "another reader undoes it": ("Conv Conv Tanh", lambda g: [g.Tanh(g.bn(y := g.conv(g.image()))), g.pointwise(y)]),
    "pre-activation": (" ".join(["Add"] * 3 + ["Conv"] * 5 + ["Relu"] * 4), pre_activation),
    "flattened tokens": ("Add MatMul Tanh", tokens),
    "transposed tokens": (
        "Add MatMul",
        lambda g: g.Transpose(
            g.bn(g.Transpose(g.MatMul(g.input(2, 5, 6), g.normal(6, 6)), perm=[0, 2, 1])), perm=[0, 2, 1]
        ),
    ),
    "before a gemm that transposes": (
        "Gemm Transpose",
        lambda g: g.Gemm(g.Transpose(g.bn(g.input(4, 6))), g.normal(6, 3), transA=1),
    ),
    "before a flatten of open size": (
        "Flatten Gemm",
        lambda g: g.dense(g.Flatten(g.bn(g.input("batch", 6, "h", "w"))), 294),
    ),
    "frozen": ("Conv", lambda g: g.Add(g.Mul(g.conv(g.image()), g.positive(1, 6, 1, 1)), g.normal(6, 1, 1))),
    "input normalization": ("Conv", lambda g: g.pointwise(g.Div(g.Sub(g.image(), g.normal(6, 1, 1)), 255.0))),
    "scale before a padded conv": ("Add Conv", lambda g: g.conv(g.Add(g.Mul(g.image(), 1.7), 0.3))),
    "scalars around hard swish": (
        "Conv Conv HardSwish",
        lambda g: g.pointwise(g.Add(g.Mul(hard_swish(g, g.Add(g.Mul(g.conv(g.image()), 1.2), 0.1)), 0.8), 0.2)),
    ),
}


@pytest.mark.parametrize(("remains", "recipe"), FOLDS.values(), ids=FOLDS)
def test_folds(remains, recipe):
    assert left(folded(recipe)) == remains


STAYS = {
    "Conv 'x' pads its input": lambda g: g.conv(stranded(g), auto_pad="SAME_LOWER", name="x"),
    "ConvTranspose 'x' adds up more inputs at some positions": lambda g: g.ConvTranspose(
        stranded(g), g.normal(6, 6, 2, 2), name="x"
    ),
    "MaxPool 'x' cannot pass a negative": lambda g: g.bn(
        g.MaxPool(g.conv(g.image()), kernel_shape=[2, 2], name="x"), gamma=MIXED
    ),
    "AveragePool 'x' averages its padding": lambda g: g.bn(
        g.AveragePool(g.conv(g.image()), kernel_shape=[2, 2], pads=[1] * 4, count_include_pad=1, name="x")
    ),
    "Relu 'x' cannot pass a shift": lambda g: g.pointwise(g.Relu(stranded(g), name="x")),
    "Conv 'x' has its channels on another": lambda g: g.bn(g.Transpose(g.conv(g.image(), name="x"), perm=[0, 2, 3, 1])),
    "Add 'x' broadcasts": lambda g: g.bn(g.Add(g.conv(g.image()), g.conv(g.image(), outs=1), name="x")),
    "Conv 'x' would have to undo a scale": lambda g: [
        g.Tanh(g.bn(y := g.conv(g.image()), gamma=[1, 1e-7])),
        g.pointwise(y, name="x"),
    ],
    "Conv 'x' would have to undo a shift": lambda g: [
        g.Tanh(g.bn(y := g.conv(g.image()), gamma=[1e-3])),
        g.pointwise(y, name="x"),
    ],
}


@pytest.mark.parametrize(("reason", "recipe"), STAYS.items(), ids=STAYS)
def test_stays_and_names_the_node_in_the_way(reason, recipe):
    (kept,) = folded(recipe).kept
    assert reason in kept.detail


def test_negative_gammas_on_a_residual_stream_stay_right():
    assert len(folded(lambda g: pre_activation(g, gamma=MIXED)).kept) < 4


def layer_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centred, deviation), g.positive(6)), g.normal(6))


def linear(g, x):
    return g.Add(g.MatMul(x, g.normal(6, 6)), g.normal(6))


def tanh_gelu(g, x):
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), 0.79788)
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


FUSED = {
    "gelu": lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5),
    "gelu halved first": lambda g, x: g.Mul(g.Mul(x, 0.5), g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)),
    "tanh gelu": tanh_gelu,
    "quick gelu": lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.702))),
    "hard swish": hard_swish,
    "layer norm": layer_norm,
    "attention": lambda g, x: g.MatMul(
        g.Softmax(g.MatMul(g.Mul(linear(g, x), 0.4), g.Transpose(linear(g, x), perm=[0, 2, 1]))), linear(g, x)
    ),
}


@pytest.mark.parametrize("block", FUSED.values(), ids=FUSED)
def test_patterns_that_runtimes_fuse_are_left_as_they_are(block):
    model = build(lambda g: linear(g, block(g, linear(g, g.input("batch", 5, 6)))))
    assert bnfold.fold(model, tidy=False).model.graph == model.graph


def inner_tensors(model):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    names = [name for node in model.graph.node for name in node.output]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    x = np.random.default_rng(0).normal(size=(2, 6, 6, 6)).astype(np.float32)
    return dict(zip(names, session(exposed).run(names, {"x0": x}), strict=True))


def mixed_network(g):
    y = g.pointwise(g.bn(g.Relu(g.bn(pre_activation(g)))))
    return g.Add(g.bn(g.conv(y)), g.bn(g.pointwise(y)))


def test_a_name_always_means_the_same_values():
    model = build(mixed_network)
    before, after = inner_tensors(model), inner_tensors(bnfold.fold(model).model)
    assert after.keys() - before.keys()
    for name in after.keys() & before.keys():
        np.testing.assert_allclose(after[name], before[name], atol=1e-5 * np.abs(before[name]).max())


def test_adjacent_only_leaves_every_tensor_alone():
    model = build(mixed_network)
    report = bnfold.fold(model, adjacent_only=True)
    before, after = inner_tensors(model), inner_tensors(report.model)
    assert operators(report.model)[BN] == 4 and report.layers_merged == 0
    for name, values in after.items():
        np.testing.assert_allclose(values, before[name], atol=1e-5 * np.abs(before[name]).max())
