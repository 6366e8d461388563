"""What the commands return. `--json` prints these fields."""

from bnfold.reports.bench import BenchReport, Latency, Timing
from bnfold.reports.fold import Action, BatchEntry, BatchReport, Census, FoldReport, Outcome
from bnfold.reports.pytorch import ExportReport, Movement, RecalibrationReport, Shape
from bnfold.reports.quantize import FloatLayer, QuantizeReport
from bnfold.reports.report import Digest, Report
from bnfold.reports.verify import Comparison, Fidelity, Shapes, VerifyReport

__all__ = [
    "Action",
    "BatchEntry",
    "BatchReport",
    "BenchReport",
    "Census",
    "Comparison",
    "Digest",
    "ExportReport",
    "Fidelity",
    "FloatLayer",
    "FoldReport",
    "Latency",
    "Movement",
    "Outcome",
    "QuantizeReport",
    "RecalibrationReport",
    "Report",
    "Shape",
    "Shapes",
    "Timing",
    "VerifyReport",
]
