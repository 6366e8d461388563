"""Three small classifiers of 3x32x32 images.

All consist of PyTorch's and timm's own classes and remember their input shape. So one that is saved whole, with
`torch.save(network, "model.pt")`, exports with a bare `bnfold export model.pt` that runs no code from the file.
"""

from collections import OrderedDict

import torch
from torch import nn


def SimpleModel() -> nn.Module:
    """A convolution and a linear layer, each followed by a BatchNorm."""
    return _classifier(
        conv1=nn.Conv2d(3, 16, 3, padding=1),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(16 * 32 * 32, 10),
        bn2=nn.BatchNorm1d(10),
    )


def BranchedModel() -> nn.Module:
    """Each block sums four 3x3 convolutions, a 1x1 and its input, all behind BatchNorms. It folds to one 3x3."""
    from timm.models.byobnet import MobileOneBlock  # timm takes seconds to import

    widths = [(3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
    blocks = [MobileOneBlock(before, after, stride=stride, num_conv_branches=4) for before, after, stride in widths]
    return _classifier(
        blocks=nn.Sequential(*blocks), pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(64, 10)
    )


def SlimModel() -> nn.Module:
    """A plain network that is wider than its task needs. Training decides which of its channels to keep."""
    layers: list[nn.Module] = []
    for before, after, stride in [(3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 2)]:
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return _classifier(
        blocks=nn.Sequential(*layers), pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(128, 10)
    )


def _classifier(**layers: nn.Module) -> nn.Module:
    network = nn.Sequential(OrderedDict(layers))
    network.example_input_array = torch.zeros(1, 3, 32, 32)
    return network
