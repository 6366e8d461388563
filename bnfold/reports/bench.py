"""What `bench` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from bnfold.reports.report import Report
from bnfold.reports.verify import Shapes


@dataclass(frozen=True)
class Latency:
    """`nodes` counts those that each provider took. `on_device`: inputs and outputs stayed on the accelerator."""

    median_ms: float
    p95_ms: float
    runs_ms: tuple[float, ...] = field(repr=False)
    nodes: dict[str, int] = field(default_factory=dict)
    on_device: bool = False


@dataclass(frozen=True)
class Timing:
    """Two models timed side by side. `interval` is the 95% confidence interval of `speedup`."""

    before: Latency
    after: Latency
    speedup: float
    interval: tuple[float, float]
    verdict: Literal["faster", "slower", "no measurable difference"]


@dataclass(frozen=True)
class BenchReport(Report):
    optimiser_on: Timing
    optimiser_off: Timing
    provider: str
    threads: int
    input_shapes: Shapes
