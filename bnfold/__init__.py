"""Fold BatchNorm and take needless arithmetic out of ONNX models, verified with onnxruntime."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from bnfold.errors import BadInput, BnfoldError, CheckFailed, CouldNotVerify, InternalError
from bnfold.garbage import collector_paused

if TYPE_CHECKING:
    from bnfold import reports as reports
    from bnfold.commands.bench import bench as bench
    from bnfold.commands.export import export as export
    from bnfold.commands.fold import fold as fold
    from bnfold.commands.fold import inspect as inspect
    from bnfold.commands.quantize import quantize as quantize
    from bnfold.commands.recalibrate import recalibrate as recalibrate
    from bnfold.commands.verify import verify as verify

__all__ = [
    "BadInput",
    "BnfoldError",
    "CheckFailed",
    "CouldNotVerify",
    "InternalError",
    "bench",
    "fold",
    "inspect",
    "quantize",
    "verify",
]

# onnxruntime reports on the models that it loads unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `--help` loads no onnx and `fold` no torch.
_COMMANDS = {name: name for name in ("fold", "quantize", "verify", "bench", "export", "recalibrate")}
_COMMANDS["inspect"] = "fold"


@collector_paused()
def __getattr__(name: str) -> object:
    if name == "reports":
        return import_module("bnfold.reports")
    if name not in _COMMANDS:
        raise AttributeError(f"module 'bnfold' has no attribute {name!r}")
    return getattr(import_module(f"bnfold.commands.{_COMMANDS[name]}"), name)
