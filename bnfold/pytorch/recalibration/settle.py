"""Recalibrating a loaded checkpoint, from the choice of a device to the report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.recalibration.calibration import Calibration
from bnfold.pytorch.recalibration.data import Data
from bnfold.pytorch.recalibration.model import Model
from bnfold.pytorch.recalibration.ranks import Group
from bnfold.reports import RecalibrationReport


def settle(checkpoint: Checkpoint, data: Data, group: Group, device_name: str) -> RecalibrationReport:
    """Recalibrate the checkpoint's module in place."""
    if checkpoint.is_captured:
        raise BadInput("a captured graph has no BatchNorm layers to recalibrate: add --model SPEC to take its weights")
    with torch.no_grad():
        with blaming(f"cannot use --device {device_name}"):
            device = group.device(device_name)
            torch.zeros(1, device=device).cpu()  # fails on `meta`, which takes a model but computes nothing
            checkpoint.module.to(device)
        model = Model(checkpoint.module, device)
        with _in_float32():
            calibration = Calibration(model, data, group)
            calibration.settle()
        unused = tuple(name for name in model.layers if name not in calibration.measured)
        for name in unused:
            model.layers[name].restore()  # a sweep may have reached and changed it before the others were settled
    checkpoint.module.cpu()
    if not calibration.samples:
        raise BadInput("the data has no samples")
    return RecalibrationReport(
        layers=tuple(layer.movement() for name, layer in model.layers.items() if name in calibration.measured),
        unused=unused,
        samples=calibration.samples,
        passes=calibration.passes,
        processes=group.size,
        rank=group.rank,
    )


@contextmanager
def _in_float32() -> Iterator[None]:
    """Turn off TF32 and bfloat16, which keep 10 bits of each value or fewer."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    # Parents come first, so that a setting which only inherits its value is left to inherit it.
    settings = (backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, onednn.conv, onednn.rnn, onednn.matmul)
    with ExitStack() as undo:
        for setting in settings:
            if setting.fp32_precision != "ieee":
                undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield
