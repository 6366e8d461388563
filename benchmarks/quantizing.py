"""Trains small networks on digits, and puts each through onnxruntime's quantizer with and without bnfold."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn

import bnfold
from benchmarks.runtimes import compare
from models import digits

SIZE, BATCH, CALIBRATION_BATCHES = 16, 8, 32
LEARNING_RATES = (1e-2, 1e-2, 3e-3, 1e-3)  # one for each epoch
SEEDS = range(3)


class Sum(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self)
        return sum(others, first)


def head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


def conv_relu_batchnorm() -> nn.Module:
    shapes = ((3, 32, 1), (32, 32, 2), (32, 64, 1))
    blocks = (nn.Sequential(nn.Conv2d(a, b, 3, stride), nn.ReLU(), nn.BatchNorm2d(b)) for a, b, stride in shapes)
    return nn.Sequential(*blocks, *head(64))


def tabular() -> nn.Module:
    """Its features are the pixels, of which those in the corners hardly vary."""
    features = 3 * SIZE * SIZE
    hidden = [nn.Linear(features, 128), nn.ReLU(), nn.BatchNorm1d(128)]
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(features), *hidden, nn.Linear(128, 10))


def pre_activation() -> nn.Module:
    def unit() -> list[nn.Module]:
        return [nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, bias=False)]

    blocks = (Sum([nn.Identity(), nn.Sequential(*unit(), *unit())]) for _ in range(3))
    return nn.Sequential(nn.Conv2d(3, 32, 3, 2), *blocks, nn.BatchNorm2d(32), nn.ReLU(), *head(32))


def repvgg() -> nn.Module:
    def block(a: int, b: int, stride: int) -> nn.Module:
        branches = [nn.Sequential(nn.Conv2d(a, b, k, stride, k // 2, bias=False), nn.BatchNorm2d(b)) for k in (3, 1)]
        return nn.Sequential(Sum(branches + [nn.BatchNorm2d(b)] * (stride == 1)), nn.ReLU())

    return nn.Sequential(block(3, 32, 2), block(32, 32, 1), block(32, 64, 2), block(64, 64, 1), *head(64))


NETWORKS = {
    "Conv, Relu, BatchNorm": conv_relu_batchnorm,
    "tabular": tabular,
    "pre-activation ResNet": pre_activation,
    "RepVGG, merged": repvgg,
}
TOOLS: dict[str, Callable[[Path, Path], object]] = {
    "onnxruntime": partial(quantization.quant_pre_process, skip_symbolic_shape=True),
    "bnfold": bnfold.fold,
    "`--float-only`": partial(bnfold.fold, float_only=True),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self._batches = iter(images.split(BATCH)[:CALIBRATION_BATCHES])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"input": batch.numpy()} for batch in self._batches), None)


def trained(build: Callable[[], nn.Module], data: digits.Digits, seed: int, path: Path) -> Path:
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam((network := build()).parameters())
    for rate in LEARNING_RATES:
        optimizer.param_groups[0]["lr"] = rate
        digits.train_epoch(network, data, optimizer, batch_size=32)
    example = (data.images[:BATCH],)
    torch.onnx.export(network.eval(), example, path, dynamo=False, do_constant_folding=False, input_names=["input"])
    return path


def quantized(source: Path, images: Tensor) -> list[Path]:
    """Static and then dynamic, each per tensor and then per channel. Unsigned weights cannot saturate without VNNI."""
    paths = [source.with_suffix(f".{number}.onnx") for number in range(4)]
    unsigned = quantization.QuantType.QUInt8
    for per_channel in (False, True):
        settings = {"per_channel": per_channel, "weight_type": unsigned}
        quantization.quantize_static(source, paths[per_channel], Samples(images), activation_type=unsigned, **settings)
        quantization.quantize_dynamic(source, paths[2 + per_channel], **settings)
    return paths


def scores(path: Path, images: Tensor) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"input": batch.numpy()})[0] for batch in images.split(BATCH)])


def measure(original: Path, training: digits.Digits, held_out: digits.Digits) -> np.ndarray:
    """For each tool: the accuracy and milliseconds of the first quantizer's result, and the decibels of all four."""
    wanted, rows, firsts = scores(original, held_out.images), [], []
    for number, prepare in enumerate(TOOLS.values()):
        prepare(original, prepared := original.with_name(f"prepared{number}.onnx"))
        paths = quantized(prepared, training.images)
        results = [scores(path, held_out.images) for path in paths]
        decibels = [10 * np.log10(np.sum(wanted**2) / np.sum((result - wanted) ** 2)) for result in results]
        rows.append([np.mean(results[0].argmax(1) == held_out.labels.numpy()), *decibels])
        firsts.append(paths[0])
    milliseconds, speedups, _ = compare("on", (BATCH, 3, SIZE, SIZE), original, firsts)
    return np.insert(rows, 1, milliseconds / np.array(speedups), axis=1)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    training, held_out = digits.load(SIZE)
    print("| network | prepared by | accuracy | ms | static, dB | per channel | dynamic, dB | per channel |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, build in NETWORKS.items():
            originals = (trained(build, training, seed, Path(folder, "original.onnx")) for seed in SEEDS)
            means = np.mean([measure(original, training, held_out) for original in originals], axis=0)
            for label, tool, (accuracy, milliseconds, *decibels) in zip_longest([name], TOOLS, means, fillvalue=""):
                cells = [label, tool, f"{accuracy:.1%}", f"{milliseconds:.2f}", *(f"{each:.0f}" for each in decibels)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
