"""The names, shapes and types of inputs."""

import numpy as np
import pytest
import torch
from checkpoints import (
    Around,
    Block,
    assert_close,
    assert_computes,
    run,
    sequential,
    trained,
)
from torch import nn

import bnfold
from bnfold import BadInput


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.embedding = Block(3, 4), nn.Embedding(9, 4)

    def forward(self, image, tokens, offset=None, gain=None, double=True):
        features = self.block(image).mean((2, 3)) * (2 if double is True else 1)
        scores = features + self.embedding(tokens).sum(1)
        return {"scores": scores if gain is None else scores * gain, "extra": (features, None, -features), "loss": None}


@pytest.mark.parametrize("shape", ["1,3,H,W", "?,3,-1,-1"])
def test_open_height_and_width(shape):
    net = trained(Around(lambda y: nn.functional.interpolate(y[..., ::2, ::2], y.shape[2:])))
    report = bnfold.export(net, input_shapes=[shape])
    assert report.outputs["output"][2:] == report.inputs["input"][2:]
    for size in ((3, 10, 6), (3, 7, 13)):
        assert_computes(report.model, net, size)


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


def test_program_in_memory_keeps_its_open_dimensions():
    net, dynamic = sequential(), torch.export.Dim.DYNAMIC
    program = torch.export.export(net, (torch.zeros(2, 3, 8, 9),), dynamic_shapes=({0: dynamic, 3: dynamic},))
    assert_computes(bnfold.export(program).model, net, (3, 8, 20))


class MaskedMean(nn.Linear):
    def forward(self, x, lengths):
        mask = torch.arange(x.shape[1]) < lengths[:, None]
        return (super().forward(x) * mask[..., None]).sum(1) / lengths[:, None]


@pytest.mark.parametrize("types", [["lengths:int64"], ["float", "torch.long"], {"lengths": np.int64}, "lengths=int64"])
def test_an_input_takes_the_type_given(types):
    net = MaskedMean(3, 2)
    report = bnfold.export(net, input_shapes=["1,5,3", "1"], input_types=types)
    assert (report.types, report.notes) == ({"x": "float32", "lengths": "int64", "output": "float32"}, ())
    x, lengths = torch.randn(3, 5, 3), torch.tensor([5, 1, 3])
    assert_close(run(report.model, x, lengths)["output"], net(x, lengths))


def test_a_guessed_type_is_said():
    (note,) = bnfold.export(MaskedMean(3, 2), input_shapes=["1,5,3", "1"]).notes
    assert "--input-type lengths:int64" in note


def test_indices_need_a_type_and_no_values():
    net = nn.Embedding(2, 3)
    with pytest.raises(BadInput, match="--input-type"):
        bnfold.export(net, input_shapes=["1,9"])
    indices = torch.tensor([[0, 1] * 4 + [0]], dtype=torch.int32)
    model = bnfold.export(net, input_shapes=["1,9"], input_types=["int32"]).model
    assert_close(run(model, indices)["output"], net(indices))


@pytest.mark.parametrize(
    ("types", "message"), [("int64", "must name one"), ("size:int64", "x, lengths"), ("x:text", "takes float32")]
)
def test_wrong_types(types, message):
    with pytest.raises(BadInput, match=message):
        bnfold.export(MaskedMean(3, 2), input_shapes=["1,5,3", "1"], input_types=types)
