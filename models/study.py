"""What BatchNorm gives in training, what stale statistics cost, and what recalibration gets back."""

import argparse
import copy
from pathlib import Path

import digits
import numpy as np
import torch
from digits import Digits
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

import bnfold

LEARNING_RATES = (0.001, 0.01, 0.1, 1.0)
BATCH_SIZES = (4, 32, 256)
SIZE = 16


def network(batchnorm: bool) -> nn.Module:
    """Six convolutions, which start from the same He-initialized weights with and without BatchNorm."""
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 16, 2), (16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 32, 2), (32, 32, 1)):
        conv = nn.Conv2d(before, after, 3, stride, padding=1)
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        layers += [conv, nn.BatchNorm2d(after) if batchnorm else nn.Identity(), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def train(model: nn.Module, data: Digits, rate: float, batch_size: int, epochs: int) -> nn.Module:
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        digits.train_epoch(model, data, optimizer, batch_size)
        schedule.step()
    return model


def grid(training: Digits, held_out: Digits, seed: int, epochs: int) -> np.ndarray:
    """Accuracy by [batch size, without or with BatchNorm, learning rate]."""
    scores = np.zeros((len(BATCH_SIZES), 2, len(LEARNING_RATES)))
    for size, batchnorm, rate in np.ndindex(scores.shape):
        torch.manual_seed(seed)
        model = train(network(bool(batchnorm)), training, LEARNING_RATES[rate], BATCH_SIZES[size], epochs)
        scores[size, batchnorm, rate] = digits.accuracy(model, held_out)
    return scores


def staleness(training: Digits, held_out: Digits, seed: int, epochs: int) -> dict[str, tuple[float, float]]:
    """Accuracy before and after recalibration, for several things that happen to a trained network."""
    torch.manual_seed(seed)
    trained = train(network(batchnorm=True), training, 0.1, 32, epochs)

    pruned = copy.deepcopy(trained)
    for layer in pruned.modules():
        if isinstance(layer, nn.Conv2d):
            prune.l1_unstructured(layer, "weight", amount=0.6)

    averaged, moving = AveragedModel(trained), copy.deepcopy(trained)
    for _ in range(epochs):
        averaged.update_parameters(train(moving, training, 0.1, 32, epochs=1))

    def faded(data: Digits) -> Digits:
        return Digits(0.5 * data.images + 0.3, data.labels)

    cases = {
        "as trained": (trained, training, held_out),
        "few large\nbatches": (train(network(batchnorm=True), training, 0.1, 256, epochs), training, held_out),
        "weights\naveraged": (averaged.module, training, held_out),
        "60% pruned": (pruned, training, held_out),
        "faded\nimages": (trained, faded(training), faded(held_out)),
    }
    return {
        name: (digits.accuracy(model, test), digits.accuracy(bnfold.recalibrate(model, data.images).model, test))
        for name, (model, data, test) in cases.items()
    }


def plot(grids: np.ndarray, cases: list[str], stale: np.ndarray, path: Path) -> None:
    """Both arrays have the seed as their first axis. Lines and bars are means; bands and dots show the seeds."""
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    *panels, bars = figure.subplots(1, len(BATCH_SIZES) + 1, sharey=True, width_ratios=[1] * len(BATCH_SIZES) + [2])
    for panel, size, runs in zip(panels, BATCH_SIZES, grids.swapaxes(0, 1), strict=True):
        for scores, label, color in zip(
            runs.swapaxes(0, 1), ("without BatchNorm", "with BatchNorm"), ("C1", "C0"), strict=True
        ):
            panel.semilogx(LEARNING_RATES, scores.mean(0), "o-", color=color, label=label)
            panel.fill_between(LEARNING_RATES, scores.min(0), scores.max(0), color=color, alpha=0.15, linewidth=0)
        panel.set(title=f"Batch size {size}", xlabel="learning rate", ylim=(0, 118), yticks=range(0, 101, 20))
    panels[0].set_ylabel("held-out accuracy (%)")
    panels[0].legend(loc="upper center", ncols=2, frameon=False, fontsize=7, columnspacing=0.8, handlelength=1.2)
    for scores, label, color, offset in zip(
        stale.T, ("running averages", "recalibrated"), ("C7", "C2"), (-0.2, 0.2), strict=True
    ):
        places = np.arange(len(cases)) + offset
        bars.bar(places, scores.mean(1), 0.4, color=color, label=label)
        bars.plot(places, scores, "k.", markersize=3)
    bars.set(title="Stale statistics", xticks=range(len(cases)), xticklabels=cases)
    bars.legend(loc="upper center", ncols=2, frameon=False, fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(path: Path, seeds: int, epochs: int) -> None:
    torch.set_num_threads(1)  # faster at this size, and repeatable
    training, held_out = digits.load(SIZE)
    grids = 100 * np.stack([grid(training, held_out, seed, epochs) for seed in range(seeds)])
    runs = [staleness(training, held_out, seed, epochs) for seed in range(seeds)]
    cases, stale = list(runs[0]), 100 * np.array([list(run.values()) for run in runs])

    print(f"Held-out accuracy in %, mean of {seeds} seeds, at learning rates {LEARNING_RATES}")
    for size, (without, with_batchnorm) in zip(BATCH_SIZES, grids.mean(0).round(1), strict=True):
        print(f"  batch size {size:3}: without BatchNorm {without}, with {with_batchnorm}")
    print("With running averages, and recalibrated")
    for case, (before, after) in zip(cases, stale.mean(0), strict=True):
        print(f"  {' '.join(case.split()):18}{before:5.1f} -> {after:5.1f}")
    plot(grids, cases, stale, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, metavar="PLOT.png")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    main(arguments.plot, arguments.seeds, arguments.epochs)
