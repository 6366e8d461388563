"""The networks of the zoo that timm does not have."""

from itertools import pairwise

from torch import nn


def simple() -> nn.Module:
    features = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(16 * 32 * 32, 10), nn.BatchNorm1d(10))


def dcgan() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((100, 256, 128, 64, 32)):
        upsample = nn.ConvTranspose2d(inputs, outputs, 4, 2, padding=1 if layers else 0, bias=False)
        layers += [upsample, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())


def tabular() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((64, 256, 256, 128)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.BatchNorm1d(outputs)]
    return nn.Sequential(*layers, nn.Linear(128, 2))


SMALL = {"simple": (simple, (3, 32, 32)), "dcgan": (dcgan, (100, 1, 1)), "tabular": (tabular, (64,))}
