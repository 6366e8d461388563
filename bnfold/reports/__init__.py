"""What the commands return. `--json` prints these fields."""

from bnfold.reports.bench import BenchReport, Latency, Timing
from bnfold.reports.fold import Action, BatchEntry, BatchReport, Census, FoldReport, Outcome
from bnfold.reports.pytorch import ExportReport, Movement, RecalibrationReport, Shape
from bnfold.reports.verify import Comparison, Shapes, VerifyReport

__all__ = [
    "Action",
    "BatchEntry",
    "BatchReport",
    "BenchReport",
    "Census",
    "Comparison",
    "ExportReport",
    "FoldReport",
    "Latency",
    "Movement",
    "Outcome",
    "RecalibrationReport",
    "Shape",
    "Shapes",
    "Timing",
    "VerifyReport",
]
