"""What the exported graph looks like, and models that are hard to export."""

import onnx
import pytest
import torch
from checkpoints import (
    SHAPE,
    Around,
    Net,
    assert_close,
    assert_computes,
    count_batchnorms,
    run,
    saved,
    sequential,
    trained,
)
from torch import nn
from torch.nn.utils import prune

import bnfold
from bnfold import BadInput, CouldNotVerify


def test_pruned_module(tmp_path):
    net = sequential()
    prune.l1_unstructured(net[0], "weight", 0.5)
    for source in (net, saved(net, tmp_path)):
        assert_computes(bnfold.export(source).model, net)


@pytest.mark.parametrize("opset", [7, 13, 18, 21])
def test_opsets_give_one_readable_file_without_local_paths(tmp_path, opset):
    net, output = trained(Net()), tmp_path / "out" / "model.onnx"
    report = bnfold.export(net, output, input_shapes=SHAPE, opset=opset)
    assert list(output.parent.iterdir()) == [output]
    assert (report.inputs, report.outputs) == ({"input": ("batch", 3, 8, 8)}, {"output": ("batch", 5)})
    for unwanted in (b".py", b"bnfold", str(tmp_path).encode()):
        assert unwanted not in output.read_bytes()
    model = onnx.load(output)
    onnx.checker.check_model(model, full_check=True)
    assert [entry.version for entry in model.opset_import if not entry.domain] == [opset]
    assert count_batchnorms(model) == 2
    assert_computes(output, net)


def test_sizes_that_a_trace_would_freeze():
    net = trained(Around(lambda y: y.sum((2, 3)) + torch.zeros(len(y), 1)))
    assert_computes(bnfold.export(net, input_shapes=SHAPE).model, net, batches=(1, 5))


@pytest.mark.parametrize(
    "function", [lambda y: y.view(1, -1) @ torch.ones(256, 2), lambda y: [image.sum(0) for image in y]]
)
def test_batch_that_cannot_be_open_is_fixed_and_said(function):
    net = trained(Around(function))
    report = bnfold.export(net, input_shapes=SHAPE)
    assert report.inputs["input"] == (1, 3, 8, 8)
    assert "fixed at 1" in report.notes[0]
    x = torch.randn(1, 3, 8, 8)
    assert_close(run(report.model, x)["output"].flatten(), net(x)[0].flatten())
    with pytest.raises(BadInput):
        bnfold.export(net, input_shapes=["N,3,8,8"])


def test_fixed_batch_on_request():
    net = trained(Net())
    report = bnfold.export(net, input_shapes=["2,3,8,8"], fixed_batch=True)
    assert (report.outputs, report.notes) == ({"output": (2, 5)}, ())
    assert_computes(report.model, net, batches=[2])


def test_layers_without_statistics_are_pointed_out():
    net = sequential()
    net[1] = nn.BatchNorm2d(4, track_running_stats=False).eval()
    report = bnfold.export(net)
    assert "depends on the rest of its batch" in report.notes[0]
    assert "--recalibrate" in report.notes[0]
    assert_computes(report.model, net)


def test_a_branch_on_values_is_refused_unless_the_user_vouches_for_it():
    net = trained(Around(lambda y: y if y.max() < 1e3 else -y))
    with pytest.raises(bnfold.BadInput, match="--one-path"):
        bnfold.export(net, input_shapes=SHAPE)
    assert_computes(bnfold.export(net, input_shapes=SHAPE, one_path=True).model, net)


def test_a_branch_on_shapes_or_weights_is_no_obstacle():
    net = trained(
        Around(lambda y: y if y.shape[1] > 1 and len(y[0]) > 1 and y.size(1) > 1 and torch.ones(1).to(y).item() else -y)
    )
    assert_computes(bnfold.export(net, input_shapes=SHAPE, opset=17).model, net)


def test_unsupported_operator_is_named_and_the_exporters_stay_silent(capfd):
    with pytest.raises(BadInput, match="linalg_eigvalsh"):
        bnfold.export(Around(torch.linalg.eigvalsh), input_shapes=SHAPE, fixed_batch=True)
    assert capfd.readouterr() == ("", "")


def test_dropout_that_ignores_eval_mode_is_named():
    with pytest.raises(CouldNotVerify, match="random numbers"):
        bnfold.export(Around(nn.functional.dropout), input_shapes=SHAPE)
