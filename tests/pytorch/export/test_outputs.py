"""The names and shapes of outputs, and the choice among them."""

from typing import NamedTuple

import pytest
import torch
from checkpoints import (
    Around,
    assert_close,
    run,
    trained,
)
from torch import nn

import bnfold
from bnfold import BadInput


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


def test_fields_name_the_outputs():
    report = bnfold.export(trained(Around(lambda y: Pair(y - 1, y + 1))), input_shapes=["photo:1,3,8,8"])
    assert (list(report.inputs), list(report.outputs)) == (["photo"], ["low", "high"])


class Three(nn.Linear):
    def forward(self, x):
        y = nn.functional.linear(x, self.weight)
        return y.sin(), y.cos(), y.exp()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("capture", "opset"), [(lambda net: net, 18), (lambda net: net, 21), (torch.jit.script, 18)])
def test_outputs_are_chosen_named_and_ordered(capture, opset):
    net, x = Three(3, 2), torch.randn(4, 3)
    report = bnfold.export(capture(net), input_shapes=["1,3"], outputs=["output_2=last, 0"], opset=opset)
    outputs = run(report.model, x)
    assert list(outputs) == ["last", "output_0"]
    assert_close(outputs["last"], net(x)[2])
    assert_close(outputs["output_0"], net(x)[0])
    assert "Cos" not in {node.op_type for node in report.model.graph.node}


@pytest.mark.parametrize(
    ("outputs", "message"), [("logits", "has output_0, output_1"), ("0=y,1=y", "two tensors"), ({0: "input"}, "two")]
)
def test_wrong_outputs(outputs, message):
    with pytest.raises(BadInput, match=message):
        bnfold.export(Three(3, 2), input_shapes=["1,3"], outputs=outputs)


@pytest.mark.parametrize(
    ("function", "shape", "declared"),
    [
        (lambda y: y.view(y.shape[0], 2, -1), "1,3,8,8", ("batch", 2, 128)),
        (lambda y: y.view(y.shape[0], -1, y.shape[2] * y.shape[3]), "1,3,H,W", ("batch", 4, "output_2")),
        (lambda y: y[:, :, ::200, 0] + 1, "1,3,H,8", ("batch", 4, "output_2")),
        (lambda y: y[:, y.sum((0, 2, 3)) < 1e9], "1,3,8,8", ("batch", "output_1", 8, 8)),
    ],
)
def test_sizes_are_declared_as_fixed_only_if_they_are(function, shape, declared):
    report = bnfold.export(trained(Around(function)), input_shapes=[shape])
    assert report.outputs["output"] == declared
