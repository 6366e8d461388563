"""Train both networks on digits, and write simple.pt, branched.pt, train.npz and held_out.npz to a folder."""

import argparse
from pathlib import Path

import digits
import numpy as np
import torch
from networks import BranchedModel, SimpleModel

LEARNING_RATES = (3e-3, 1e-3, 2e-4)  # one for each epoch


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    training, held_out = digits.load()
    for name, data in (("train", training), ("held_out", held_out)):
        np.savez_compressed(folder / f"{name}.npz", images=data.images.numpy(), labels=data.labels.numpy())

    for name, build in (("simple", SimpleModel), ("branched", BranchedModel)):
        torch.manual_seed(0)
        network = build()
        optimiser = torch.optim.Adam(network.parameters())
        for rate in LEARNING_RATES:
            optimiser.param_groups[0]["lr"] = rate
            digits.train_epoch(network, training, optimiser, batch_size=32)
        accuracy = digits.accuracy(network, held_out)
        torch.save(network, path := folder / f"{name}.pt")
        print(f"{path}: {accuracy:.2%} of {len(held_out.labels)} held-out digits in PyTorch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
