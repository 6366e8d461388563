"""Data for the recalibration tests, and what each BatchNorm's input really is in the final model."""

import copy
from collections import defaultdict

import torch
from torch import nn


def images(count=50):
    """Sorted by brightness, so that the variance between batches matters."""
    noise = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return noise + torch.linspace(-2, 6, count).view(-1, 1, 1, 1)


def assert_settled(module, *inputs):
    """Runs all the data at once in float64, and compares each layer's statistics with its input's."""
    module, seen = copy.deepcopy(module).double(), defaultdict(list)
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            axis = getattr(layer, "axis", 1)
            layer.register_forward_pre_hook(
                lambda layer, x, axis=axis: seen[layer].append(x[0].movedim(axis, 0).flatten(1).clone())
            )
    with torch.no_grad():
        module(*(tensor.double() for tensor in inputs))
    assert seen
    for layer, parts in seen.items():
        variance, mean = torch.var_mean(torch.cat(parts, 1), 1, correction=0)
        torch.testing.assert_close(layer.running_mean, mean, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(layer.running_var, variance, rtol=1e-4, atol=1e-8)
