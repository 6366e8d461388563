"""Giving each BatchNorm the moments that its input has in the final model."""

import torch

from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.recalibration.data import Data
from bnfold.pytorch.recalibration.ranks import Share, joined
from bnfold.pytorch.recalibration.statistics import Calibration
from bnfold.pytorch.user_code import blaming
from bnfold.reports import RecalibrationReport


def settle(checkpoint: Checkpoint, data: Data, device_name: str) -> RecalibrationReport:
    """Recalibrate the checkpoint's module in place."""
    if checkpoint.is_captured:
        raise BadInput("a captured graph has no BatchNorm layers to recalibrate: add --model SPEC to take its weights")
    # By default, convolutions on a GPU keep only 10 bits of each value.
    with joined() as group, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with blaming(f"cannot use --device {device_name}"):
            device = group.device(device_name)
            checkpoint.module.to(device)
        calibration = Calibration(checkpoint.module, Share(data, group), group, device)
        calibration.settle()
    checkpoint.module.cpu()
    if not calibration.samples:
        raise BadInput("the data has no samples")
    return RecalibrationReport(
        layers=tuple(layer.movement() for name, layer in calibration.layers.items() if name not in calibration.pending),
        unused=tuple(name for name in calibration.layers if name in calibration.pending),
        samples=calibration.samples,
        passes=calibration.passes,
        processes=group.size,
        rank=group.rank,
    )
