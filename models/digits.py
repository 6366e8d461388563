"""scikit-learn's 1,797 handwritten digits, which need no download, and a plain loop that learns them."""

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

HELD_OUT = 360


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor


def load(size: int = 32) -> tuple[Digits, Digits]:
    """The training set and the held-out set, as 3 x size x size images with values from 0 to 1."""
    source = load_digits()
    order = torch.randperm(len(source.target), generator=torch.Generator().manual_seed(0))
    grey = torch.tensor(source.images, dtype=torch.float32)[order, None] / 16
    images = functional.interpolate(grey, size, mode="bilinear").repeat(1, 3, 1, 1)
    labels = torch.tensor(source.target)[order]
    return Digits(images[HELD_OUT:], labels[HELD_OUT:]), Digits(images[:HELD_OUT], labels[:HELD_OUT])


def train_epoch(
    network: nn.Module, data: Digits, optimizer: torch.optim.Optimizer, batch_size: int, sparsity: float = 0
) -> None:
    """`sparsity` weighs an L1 penalty on the gammas, which drives those of needless channels to zero."""
    gammas = [layer.weight for layer in network.modules() if sparsity and isinstance(layer, nn.BatchNorm2d)]
    network.train()
    # BatchNorm cannot train on the single sample that a last batch might have.
    order = torch.randperm(len(data.labels))[: len(data.labels) // batch_size * batch_size]
    for rows in order.split(batch_size):
        optimizer.zero_grad()
        loss = functional.cross_entropy(network(data.images[rows]), data.labels[rows])
        (loss + sparsity * sum(gamma.abs().sum() for gamma in gammas)).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(network: nn.Module, data: Digits) -> float:
    return (network.eval()(data.images).argmax(1) == data.labels).float().mean().item()
