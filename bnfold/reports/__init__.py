"""What the commands return. `--json` prints these fields."""

from bnfold.reports.bench import BenchReport, Latency, Timing
from bnfold.reports.fold import Action, BatchEntry, BatchReport, Census, FoldReport, Outcome
from bnfold.reports.pytorch import ExportReport, Movement, RecalibrationReport, Shape
from bnfold.reports.quantize import FloatLayer, QuantizeReport
from bnfold.reports.verify import Comparison, Fidelity, Shapes, VerifyReport

__all__ = [
    "Action",
    "BatchEntry",
    "BatchReport",
    "BenchReport",
    "Census",
    "Comparison",
    "ExportReport",
    "Fidelity",
    "FloatLayer",
    "FoldReport",
    "Latency",
    "Movement",
    "Outcome",
    "QuantizeReport",
    "RecalibrationReport",
    "Shape",
    "Shapes",
    "Timing",
    "VerifyReport",
]
