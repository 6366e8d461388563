"""Train the networks on digits, and write simple.pt, branched.pt, slim.pt, train.npz and held_out.npz to a folder."""

import argparse
from pathlib import Path

import digits
import numpy as np
import torch
from networks import BranchedModel, SimpleModel, SlimModel
from torch import nn

# Each network, the learning rate of each epoch, and the weight of the L1 penalty on its gammas.
RECIPES = {
    "simple": (SimpleModel, (3e-3, 1e-3, 2e-4), 0.0),
    "branched": (BranchedModel, (3e-3, 1e-3, 2e-4), 0.0),
    "slim": (SlimModel, (2e-2, 2e-2, 2e-2, 1e-2, 2e-3, 2e-4), 2.5e-2),
}
SMALL_GAMMA = 1e-2


@torch.no_grad()
def zero_small_gammas(network: nn.Module) -> str:
    """The network keeps its shape, so it gets no faster until bnfold removes those channels."""
    gammas = [layer.weight for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for gamma in gammas:
        gamma[gamma.abs() < SMALL_GAMMA] = 0
    zeroed = torch.cat(gammas) == 0
    return f", with {zeroed.sum()} of its {len(zeroed)} gammas zeroed"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    training, held_out = digits.load()
    for name, data in (("train", training), ("held_out", held_out)):
        np.savez_compressed(folder / f"{name}.npz", images=data.images.numpy(), labels=data.labels.numpy())

    for name, (build, rates, sparsity) in RECIPES.items():
        torch.manual_seed(0)
        network = build()
        optimizer = torch.optim.Adam(network.parameters())
        for rate in rates:
            optimizer.param_groups[0]["lr"] = rate
            digits.train_epoch(network, training, optimizer, batch_size=32, sparsity=sparsity)
        remark = zero_small_gammas(network) if sparsity else ""
        accuracy = digits.accuracy(network, held_out)
        torch.save(network, path := folder / f"{name}.pt")
        print(f"{path}: {accuracy:.2%} of {len(held_out.labels)} held-out digits in PyTorch{remark}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
