"""Padding goes into a Conv only where onnxruntime stays as fast."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import build, folded, left

import bnfold


def padded_conv(size, kernel, channels=16, fill=(), **attributes):
    def recipe(g):
        before, after = [(k - 1) // 2 for k in kernel], [k // 2 for k in kernel]
        x = g.Pad(g.input("batch", channels, *size), [0, 0, *before, 0, 0, *after], *fill)
        return g.conv(x, kernel, channels, channels, pads=[0, 0] * len(kernel), **attributes)

    return recipe


CASES = {
    "a long kernel on a width of 1": ("Conv Pad", padded_conv((128, 1), (64, 1))),
    "a short one there": ("Conv Pad", padded_conv((128, 1), (3, 1))),
    "a dynamic height": ("Conv Pad", padded_conv(("time", 1), (9, 1))),
    "a long kernel along the width": ("Conv Pad", padded_conv((1, 128), (1, 64))),
    "a kernel that lies mostly in the padding": ("Conv", padded_conv((8, 1), (64, 1))),
    "a stride, which is slow either way": ("Conv", padded_conv((128, 1), (9, 1), strides=[2, 1])),
    "a width far greater than the kernel's": ("Conv", padded_conv((1, 2048), (1, 15))),
    "a long kernel along the height of an image": ("Conv", padded_conv((32, 8), (21, 1))),
    "a small image": ("Conv", padded_conv((7, 7), (7, 7))),
    "one dimension": ("Conv", padded_conv((128,), (64,))),
}


@pytest.mark.parametrize(("wanted", "recipe"), CASES.values(), ids=CASES)
def test_a_pad_stays_only_where_the_conv_would_be_slower(wanted, recipe):
    assert left(folded(recipe)) == wanted


@pytest.mark.parametrize("fill", [(), (0.0,), ("",)], ids=str)
def test_onnxruntime_leaves_such_a_pad_too(tmp_path, fill):
    report = bnfold.fold(build(padded_conv((128, 1), (64, 1), fill=fill)))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(report.model.SerializeToString(), options)
    assert [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node] == ["Pad", "Conv"]


@pytest.mark.parametrize(("width", "wanted"), [(1, "Conv Conv"), (8, "Conv")])
def test_joining_does_not_bring_padding_to_a_layer_on_a_width_of_1(width, wanted):
    def recipe(g):
        x = g.conv(g.input("batch", 16, 64, width), (1, 1), 16, 16, group=16, pads=[4, 0, 4, 0])
        return g.conv(x, (9, 1), 16, 16, pads=[0] * 4)

    assert left(folded(recipe)) == wanted


@pytest.mark.parametrize("settings", [{}, {"mode": "edge"}])
def test_a_pad_with_axes_still_runs_with_the_optimizer_on_once_it_follows_a_transpose(settings):
    def recipe(g):
        x = g.bn(g.Transpose(g.pointwise(g.image()), perm=[0, 1, 3, 2]))
        return g.Transpose(g.Pad(x, [1, 0, 2, 3], 0.5, [-1, 2], **settings), perm=[0, 1, 3, 2])

    report, feeds = folded(recipe), {"x0": np.float32(np.random.default_rng(0).normal(size=(2, 6, 6, 6)))}
    models = build(recipe), report.model
    want, got = (onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds) for model in models)
    assert report.after.batchnorms == 0
    np.testing.assert_allclose(got, want, atol=1e-5)
