"""The benchmark's results, as tables and as a chart."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.runtimes import RUNTIMES
from benchmarks.tools import PEERS, TOOLS
from benchmarks.usage import print_table
from benchmarks.zoo import BRANCHED


@dataclass
class Result:
    """What one tool made of one model. Speed-ups and errors go by runtime."""

    batchnorms: int
    call_seconds: float = nan
    process_seconds: float = nan
    mebibytes: float = nan
    speedup: dict[str, float] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)


@dataclass
class Model:
    name: str
    batchnorms: int
    results: dict[str, Result]
    milliseconds: dict[str, float] = field(default_factory=dict)

    def peers(self) -> list[Result]:
        return [result for tool, result in self.results.items() if tool in PEERS]

    def speedups(self, runtime: str) -> tuple[float, float, float]:
        """Of bnfold, of the best peer, and of timm if it applies."""
        ours, timm = (
            self.results[tool].speedup[runtime] if tool in self.results else nan for tool in ("bnfold", "timm")
        )
        return ours, max(peer.speedup[runtime] for peer in self.peers()), timm


def _cells(form: str, values: Iterable[float]) -> list[str]:
    return ["" if np.isnan(value) else format(value, form) for value in values]


def print_model(model: Model) -> None:
    latencies = ", ".join(f"{runtime} {value:.3g} ms" for runtime, value in model.milliseconds.items())
    print(f"{model.name}: {model.batchnorms} BatchNorms; {latencies}\n")
    print_table(
        ["tool", "BatchNorms", "error", *(f"speed-up {runtime}" for runtime in RUNTIMES), "call s", "process s", "MiB"],
        (
            [
                tool,
                result.batchnorms,
                *_cells(".0e", [result.error.get("off", nan)]),
                *_cells(".2f", (result.speedup.get(runtime, nan) for runtime in RUNTIMES)),
                *_cells(".3f", [result.call_seconds, result.process_seconds]),
                *_cells(".0f", [result.mebibytes]),
            ]
            for tool, result in model.results.items()
        ),
    )


def print_summary(models: list[Model]) -> None:
    counts = [[m.batchnorms, m.results["bnfold"].batchnorms, min(p.batchnorms for p in m.peers())] for m in models]
    errors = [_cells(".0e", (m.results["bnfold"].error[runtime] for runtime in ("off", "OpenVINO"))) for m in models]
    rows = [[m.name, *count, *error] for m, count, error in zip(models, counts, errors, strict=True)]
    header = ["model", "BatchNorms", "left by bnfold", "by the best peer", "error in onnxruntime", "in OpenVINO"]
    print_table(header, [*rows, ["all", *np.sum(counts, axis=0), "", ""]])

    def speed_row(m: Model) -> list[object]:
        ratios = (" / ".join(filter(None, _cells(".2f", m.speedups(runtime)))) for runtime in RUNTIMES)
        return [m.name, f"{m.milliseconds['on']:.3g}", *ratios]

    rows = [speed_row(model) for model in models]
    if branched := [model for model in models if model.name in BRANCHED]:
        means = (np.exp(np.log([m.speedups(runtime) for m in branched]).mean(axis=0)) for runtime in RUNTIMES)
        rows.append(["multi-branch, geometric mean", "", *(" / ".join(_cells(".2f", mean)) for mean in means)])
    print("Speed-ups are bnfold / best peer / timm.\n")
    print_table(["model", "original ms", "optimiser on", "optimiser off", "OpenVINO"], rows)

    def cost_row(tool: str) -> list[object]:
        results = [model.results[tool] for model in models if tool in model.results]
        call, process, memory = map(
            geometric_mean, zip(*((r.call_seconds, r.process_seconds, r.mebibytes) for r in results), strict=True)
        )
        return [tool, f"{call:.3f}", f"{process:.2f}", f"{memory:.0f}"]

    print_table(["tool", "Python call, s", "whole process, s", "peak MiB"], map(cost_row, TOOLS))


def draw_chart(models: list[Model], path: Path) -> None:
    models = sorted(models, key=lambda model: model.speedups("on")[0])
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(models)), layout="constrained")
    speed, left = figure.subplots(1, 2, sharey=True)
    panels = {
        speed: ("Speed-up, with onnxruntime's optimiser on", "%.2fx", [m.speedups("on")[:2] for m in models]),
        left: (
            "BatchNorms left",
            "%d",
            [(m.results["bnfold"].batchnorms, min(p.batchnorms for p in m.peers())) for m in models],
        ),
    }
    rows = np.arange(len(models))
    for axes, (title, form, values) in panels.items():
        ours, peers = np.transpose(values)
        axes.bar_label(axes.barh(rows + 0.2, ours, 0.4, color="tab:blue", label="bnfold"), fmt=form, padding=2, size=7)
        axes.bar_label(
            axes.barh(rows - 0.2, peers, 0.4, color="0.75", label="best of five peers"), fmt=form, padding=2, size=7
        )
        axes.set(title=title, yticks=rows, yticklabels=[model.name for model in models])
        axes.margins(x=0.1, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    speed.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
