"""Small PyTorch networks for the export tests, and the comparison of an ONNX model with one of them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

NET = f"{__file__}:Net"
SHAPE = ["1,3,8,8"]


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)

    def forward(self, x):
        return self.bn(self.conv(x)).relu()


class Net(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.block, self.dropout = Block(3, 4), nn.Dropout()
        self.fc, self.bn = nn.Linear(4, classes), nn.BatchNorm1d(classes)

    def forward(self, x):
        return self.bn(self.fc(self.dropout(self.block(x).mean((2, 3)))))


class Around(nn.Module):
    """A block, and any function of its output."""

    def __init__(self, function):
        super().__init__()
        self.block, self.function = Block(3, 4), function

    def forward(self, x):
        return self.function(self.block(x))


def trained(module, seed=0):
    """The module in eval mode, with weights and statistics that no freshly built one has."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2, generator=generator)
        elif tensor.is_floating_point():
            tensor.add_(0.1 * tensor[0].numel() ** -0.5 * torch.randn(tensor.shape, generator=generator))
    return module.eval()


def sequential():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)]
    module = trained(nn.Sequential(*layers))
    module.example_input_array = torch.zeros(1, 3, 8, 8)
    return module


def saved(content, folder, name="model.pt", **options):
    torch.save(content, path := Path(folder, name), **options)
    return path


def run(model, *inputs):
    """The outputs of an ONNX model or file, by name."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )
    feed = {info.name: tensor.numpy() for info, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return dict(zip((info.name for info in session.get_outputs()), session.run(None, feed), strict=True))


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), strict=True)


def assert_computes(model, module, shape=(3, 8, 8), batches=(1, 4)):
    for batch in batches:
        x = torch.randn(batch, *shape, generator=torch.Generator().manual_seed(batch))
        (output,) = run(model, x).values()
        assert_close(output, module(x))


def count_batchnorms(model):
    return sum(node.op_type == "BatchNormalization" for node in model.graph.node)
