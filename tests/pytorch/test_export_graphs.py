"""What the exported graph looks like, and models that are hard to export."""

import copy
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from checkpoints import (
    SHAPE,
    Block,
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


class Around(nn.Module):
    """A block, and any function of its output."""

    def __init__(self, function):
        super().__init__()
        self.block, self.function = Block(3, 4), function

    def forward(self, x):
        return self.function(self.block(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.embedding = Block(3, 4), nn.Embedding(9, 4)

    def forward(self, image, tokens, offset=None, gain=None, double=True):
        features = self.block(image).mean((2, 3)) * (2 if double is True else 1)
        scores = features + self.embedding(tokens).sum(1)
        return {"scores": scores if gain is None else scores * gain, "extra": (features, None, -features), "loss": None}


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


def test_argument_is_left_unchanged_and_exported_in_eval_mode():
    net = trained(Net()).double().train()
    before = copy.deepcopy(net.state_dict())
    report = bnfold.export(net, input_shapes=SHAPE)
    assert all(layer.training for layer in net.modules())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert_computes(report.model, net.float().eval())


def test_state_dict_and_module_in_memory():
    net, blank = trained(Net()), Net()
    before = copy.deepcopy(blank.state_dict())
    assert_computes(bnfold.export(net.state_dict(), model=blank, input_shapes=SHAPE).model, net)
    torch.testing.assert_close(blank.state_dict(), before, rtol=0, atol=0)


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


@pytest.mark.parametrize("shape", ["1,3,H,W", "?,3,-1,-1"])
def test_open_height_and_width(shape):
    net = trained(Around(lambda y: nn.functional.interpolate(y[..., ::2, ::2], y.shape[2:])))
    report = bnfold.export(net, input_shapes=[shape])
    assert report.outputs["output"][2:] == report.inputs["input"][2:]
    for size in ((3, 10, 6), (3, 7, 13)):
        assert_computes(report.model, net, size)


def test_sizes_that_a_trace_would_freeze():
    net = trained(Around(lambda y: y.sum((2, 3)) + torch.zeros(len(y), 1)))
    assert_computes(bnfold.export(net, input_shapes=SHAPE).model, net, batches=(1, 5))


def test_several_inputs_and_outputs():
    net = trained(Tagger())
    example = {"gain": np.ones((1, 4)), "tokens": np.array([[1, 8, 3]]), "image": np.random.rand(1, 3, 8, 8)}
    report = bnfold.export(net, inputs=example)
    assert list(report.inputs) == ["image", "tokens", "gain"]
    for batch in (1, 4):
        image, tokens, gain = torch.randn(batch, 3, 8, 8), torch.randint(9, (batch, 3)), torch.randn(batch, 4)
        outputs, expected = run(report.model, image, tokens, gain), net(image, tokens, gain=gain)
        assert list(outputs) == ["scores", "extra_0", "extra_2"]
        assert_close(outputs["scores"], expected["scores"])
        assert_close(outputs["extra_2"], expected["extra"][2])


def test_inputs_by_position_take_the_names_of_parameters():
    net = trained(nn.Bilinear(2, 3, 4))
    report = bnfold.export(net, input_shapes=["1,2", "1,3"])
    assert report.inputs == {"input1": ("batch", 2), "input2": ("batch", 3)}
    a, b = torch.randn(5, 2), torch.randn(5, 3)
    assert_close(run(report.model, a, b)["output"], net(a, b))


def test_fields_name_the_outputs():
    report = bnfold.export(trained(Around(lambda y: Pair(y - 1, y + 1))), input_shapes=["photo:1,3,8,8"])
    assert (list(report.inputs), list(report.outputs)) == (["photo"], ["low", "high"])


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


def test_fold_is_checked_against_pytorch():
    net = trained(Net())
    report = bnfold.export(net, input_shapes=SHAPE, fold=True)
    assert (report.batchnorms, count_batchnorms(report.model)) == (2, 0)
    assert report.verification.equivalent
    assert_computes(report.model, net)


def test_unsupported_operator_is_named_and_the_exporters_stay_silent(capfd):
    with pytest.raises(BadInput, match="linalg_eigvalsh"):
        bnfold.export(Around(torch.linalg.eigvalsh), input_shapes=SHAPE, fixed_batch=True)
    assert capfd.readouterr() == ("", "")


def test_dropout_that_ignores_eval_mode_is_named():
    with pytest.raises(CouldNotVerify, match="random numbers"):
        bnfold.export(Around(nn.functional.dropout), input_shapes=SHAPE)


def test_program_in_memory_keeps_its_open_dimensions():
    net, dynamic = sequential(), torch.export.Dim.DYNAMIC
    program = torch.export.export(net, (torch.zeros(2, 3, 8, 9),), dynamic_shapes=({0: dynamic, 3: dynamic},))
    assert_computes(bnfold.export(program).model, net, (3, 8, 20))
