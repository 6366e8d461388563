"""Recalibrating a loaded checkpoint, from the choice of a device to the report."""

import torch

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.recalibration.calibration import Calibration
from bnfold.pytorch.recalibration.data import Data
from bnfold.pytorch.recalibration.model import Model
from bnfold.pytorch.recalibration.precision import in_float32
from bnfold.pytorch.recalibration.ranks import Share, joined
from bnfold.reports import RecalibrationReport


def settle(checkpoint: Checkpoint, data: Data, device_name: str) -> RecalibrationReport:
    """Recalibrate the checkpoint's module in place."""
    if checkpoint.is_captured:
        raise BadInput("a captured graph has no BatchNorm layers to recalibrate: add --model SPEC to take its weights")
    with joined() as group, torch.no_grad():
        with blaming(f"cannot use --device {device_name}"):
            device = group.device(device_name)
            torch.zeros(1, device=device).cpu()  # `meta` takes a model, but computes nothing
            checkpoint.module.to(device)
        model = Model(checkpoint.module, device)
        with in_float32(device):
            calibration = Calibration(model, Share(data, group), group, data.seed)
            calibration.settle()
        unused = tuple(name for name in model.layers if name not in calibration.measured)
        for name in unused:
            model.layers[name].restore()  # a sample may have come its way before the other layers were settled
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
