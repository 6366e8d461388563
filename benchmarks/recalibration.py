"""What exact BatchNorm statistics cost beside torch's `update_bn`, on a pretrained ResNet-50 that is downloaded."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

import bnfold
from benchmarks.usage import print_table
from bnfold.pytorch.recalibration import sweep

COUNT, SIZE, BATCH = 256, 64, 16
# In memory and on disk. Smaller budgets stand in for more data, which would take long.
BUDGETS = {
    "all in memory": (sweep.MEMORY_BYTES, 0),
    "past 64 MiB on disk": (2**26, sweep.DISK_BYTES),
    "64 MiB, and no disk": (2**26, 0),
}


def images(count: int) -> Tensor:
    """Smooth noise, which differs in brightness and contrast from image to image."""
    torch.manual_seed(0)
    noise = nn.functional.interpolate(torch.randn(count, 3, SIZE // 4, SIZE // 4), SIZE, mode="bilinear")
    return noise * (0.5 + torch.rand(count, 1, 1, 1)) + 0.5 * torch.randn(count, 3, 1, 1)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


@torch.no_grad()
def largest_error(model: nn.Module, data: Tensor) -> float:
    """Of any variance, against that of the layer's input in a float64 run."""
    model = copy.deepcopy(model).double().eval()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    sums: dict[nn.Module, Any] = dict.fromkeys(norms, 0)

    def add(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        sums[layer] += torch.stack([inputs[0], inputs[0] ** 2]).mean((3, 4)).sum(1) / len(data)

    for layer in norms:
        layer.register_forward_pre_hook(add)
    for batch in data.split(BATCH):
        model(batch.double())
    variances = {layer: square - mean**2 for layer, (mean, square) in sums.items()}
    return max(float(((n.running_var - v) / (v + n.eps)).abs().max()) for n, v in variances.items())


def main() -> None:
    torch.set_num_threads(1)
    model, data, rows = timm.create_model("resnet50.a1_in1k", pretrained=True), images(COUNT), []
    _, theirs = timed(partial(update_bn, data.split(BATCH), copy.deepcopy(model)))
    for where, (sweep.MEMORY_BYTES, sweep.DISK_BYTES) in BUDGETS.items():
        report, ours = timed(partial(bnfold.recalibrate, model, data, batch_size=BATCH))
        error = largest_error(report.model, data)
        rows.append([where, report.passes, f"{ours:.0f} s", f"{ours / theirs:.1f}x", f"{error:.0e}"])
    print_table(["activations", "passes", "CPU time", "over `update_bn`", "largest error of a variance"], rows)


if __name__ == "__main__":
    main()
