"""From a PyTorch checkpoint to an ONNX file. No other package imports torch."""

from bnfold.pytorch.exporting import export
from bnfold.pytorch.recalibration import recalibrate

__all__ = ["export", "recalibrate"]
