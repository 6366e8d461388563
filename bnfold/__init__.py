"""Fold BatchNorm and merge linear branches in ONNX models, verified with onnxruntime."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from bnfold.collector import collector_paused
from bnfold.errors import BadInput, BnfoldError, CheckFailed, CouldNotVerify

if TYPE_CHECKING:
    from bnfold.folding import fold as fold
    from bnfold.folding import inspect as inspect
    from bnfold.pytorch import export as export
    from bnfold.pytorch import recalibrate as recalibrate
    from bnfold.timing import bench as bench
    from bnfold.verification import verify as verify

__all__ = ["BadInput", "BnfoldError", "CheckFailed", "CouldNotVerify", "bench", "fold", "inspect", "verify"]

# onnxruntime reports on the models that it loads unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `--help` loads no onnx and `fold` no torch.
_HOMES = {
    "fold": "folding",
    "inspect": "folding",
    "verify": "verification",
    "bench": "timing",
    "export": "pytorch",
    "recalibrate": "pytorch",
}


@collector_paused()
def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'bnfold' has no attribute {name!r}")
    return getattr(import_module(f"bnfold.{_HOMES[name]}"), name)
