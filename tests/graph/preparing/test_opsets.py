"""--opset."""

import numpy as np
import onnx
import pytest
from graphs import build, conv_bn, error, left, save

import bnfold


def paddle_block(g):
    x = g.bn(g.conv(g.image(), outs=24), 24)
    return g.Softmax(g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), min=0.0, max=6.0)), 6.0), axis=3)


def test_the_report_names_the_opset_that_would_help():
    report = bnfold.fold(build(paddle_block, opset=9, ir_version=4))
    assert left(report) == "Add Clip Conv Div Mul Softmax"
    assert ["--opset 14" in note for note in report.notes] == [True]


@pytest.mark.parametrize("external", [False, True])
def test_conversion_keeps_results_interface_and_metadata(tmp_path, external):
    model = build(paddle_block, opset=9, ir_version=4)
    model.graph.node[0].metadata_props.add(key="source", value="here")
    source = save(model, tmp_path / "a.onnx", save_as_external_data=external, size_threshold=0)
    assert bnfold.fold(source, tmp_path / "b.onnx", opset=14).verification.equivalent
    result = onnx.load(tmp_path / "b.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert [node.op_type for node in result.graph.node] == ["Conv", "HardSwish", "Softmax"]
    assert (result.opset_import[0].version, result.ir_version) == (14, 7) and error(model, result) < 2e-5
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert result.graph.node[0].metadata_props == model.graph.node[0].metadata_props


def test_a_file_from_before_opset_7_folds():
    old = build(lambda g: g.bn(g.conv(g.input(2, 6, 6, 6)), is_test=1), opset=6, ir_version=4)
    report = bnfold.fold(old, opset=13)
    assert left(report) == "Conv"
    assert error(build(lambda g: g.bn(g.conv(g.input(2, 6, 6, 6)))), report.model) < 2e-5


CHANGED = {
    "upsample": (9, lambda g: g.Upsample(g.image(), [1, 1, 1.5, 3.0], mode="nearest")),
    "linear upsample": (7, lambda g: g.Upsample(g.image(), scales=[1.0, 1.0, 2.0, 2.0], mode="linear")),
    "resize": (10, lambda g: g.Resize(g.image(), [1, 1, 3.0, 2.0], mode="nearest")),
    "resize down": (10, lambda g: g.Resize(g.image(), [1, 1, 0.7, 0.4], mode="nearest")),
    "linear resize": (10, lambda g: g.Resize(g.image(), [1, 1, 2.0, 0.5], mode="linear")),
    "softmax": (11, lambda g: g.Softmax(g.image())),
    "hardmax": (11, lambda g: g.Hardmax(g.image())),
    "pad": (9, lambda g: g.Pad(g.image(), pads=[0, 0, 1, 2] * 2, value=2.0)),
    "slice": (9, lambda g: g.Slice(g.image(), starts=[1], ends=[4], axes=[2])),
    "clip": (9, lambda g: g.Clip(g.image(), min=np.float32(-0.5))),
}


@pytest.mark.parametrize(("opset", "recipe"), CHANGED.values(), ids=CHANGED)
def test_operators_that_changed_keep_their_results(opset, recipe):
    model = build(recipe, opset=opset, ir_version=4)
    assert error(model, bnfold.fold(model, opset=18, verify=False).model) < 2e-5


@pytest.mark.parametrize("opset", [-1, 17, 1000])
def test_a_lower_or_unknown_opset_is_refused(opset):
    with pytest.raises(bnfold.BadInput, match="--opset must be from 18"):
        bnfold.fold(build(conv_bn), opset=opset)


def test_a_failed_conversion_is_explained():
    model = build(lambda g: g.BatchNormalization(g.image(), *[g.positive(6, 6, 6)] * 4, spatial=0), opset=7)
    with pytest.raises(bnfold.BadInput, match=r"cannot convert the model from opset 7 to 14: .*spatial"):
        bnfold.fold(model, opset=14)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 1, 1), 1), ((1, "width", 1), 1), ((6, 1, 5), -2), ((6, 1, 1), 2)], ids=str
)
def test_a_softmax_over_one_long_axis_is_not_flattened(op_type, shape, axis):
    model = build(lambda g: getattr(g, op_type)(g.input("batch", *shape), axis=axis), opset=11, ir_version=6)
    report = bnfold.fold(model, opset=14, verify=False)
    assert left(report) == op_type and error(model, report.model) < 2e-5
