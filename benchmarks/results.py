"""The benchmark's results, and their tables."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import nan
from statistics import geometric_mean

import numpy as np

from benchmarks.runtimes import RUNTIMES
from benchmarks.tools import PEERS, TOOLS
from benchmarks.usage import print_table
from benchmarks.zoo import GROUPS


@dataclass
class Result:
    """What one tool made of one model. Speed-ups and errors go by runtime."""

    batchnorms: int
    nodes: int
    multiplications: int
    call_seconds: float = nan
    process_seconds: float = nan
    mebibytes: float = nan
    speedup: dict[str, float] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)


@dataclass
class Model:
    name: str
    original: Result
    results: dict[str, Result]
    milliseconds: dict[str, float] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return next((group for group, names in GROUPS.items() if self.name in names), "other")

    def peers(self) -> list[Result]:
        return [result for tool, result in self.results.items() if tool in PEERS]

    def counts(self, what: str) -> tuple[int, int, int]:
        """In the original, in bnfold's result, and in the best peer's."""
        original, ours, *peers = (
            getattr(each, what) for each in (self.original, self.results["bnfold"], *self.peers())
        )
        return original, ours, min(peers)

    def speedups(self, runtime: str) -> tuple[float, float]:
        """Of bnfold, and of the best peer."""
        return self.results["bnfold"].speedup[runtime], max(peer.speedup[runtime] for peer in self.peers())


def grouped(models: list[Model]) -> dict[str, list[Model]]:
    return {model.group: [other for other in models if other.group == model.group] for model in models}


def _cells(form: str, values: Iterable[float]) -> list[str]:
    return ["" if np.isnan(value) else format(value, form) for value in values]


def _pair(form: str, values: Iterable[float]) -> str:
    return " / ".join(_cells(form, values))


def print_model(model: Model) -> None:
    latencies = ", ".join(f"{runtime} {value:.3g} ms" for runtime, value in model.milliseconds.items())
    print(f"{model.name}: {latencies}\n")
    counts = ["BatchNorms", "nodes", "multiplications"]
    print_table(
        ["tool", *counts, "error", *(f"speed-up {runtime}" for runtime in RUNTIMES), "call s", "process s", "MiB"],
        (
            [
                tool,
                result.batchnorms,
                result.nodes,
                result.multiplications,
                *_cells(".0e", [result.error.get("off", nan)]),
                *_cells(".2f", (result.speedup.get(runtime, nan) for runtime in RUNTIMES)),
                *_cells(".3f", [result.call_seconds, result.process_seconds]),
                *_cells(".0f", [result.mebibytes]),
            ]
            for tool, result in {"none": model.original, **model.results}.items()
        ),
    )


def print_results(models: list[Model]) -> None:
    _print_counts(models)
    _print_speedups(models)


def print_costs(models: list[Model]) -> None:
    _print_usage(models)
    _print_lead(models)


def _print_counts(models: list[Model]) -> None:
    def row(name: str, members: list[Model]) -> list[str]:
        batchnorms, nodes = (np.sum([m.counts(what) for m in members], axis=0) for what in ("batchnorms", "nodes"))
        work = np.array([m.counts("multiplications") for m in members])
        share = map(geometric_mean, (work[:, 1:] / work[:, :1]).T)
        error = max(m.results["bnfold"].error["off"] for m in members)
        return [
            name,
            *(f"{c[0]} to {_pair('d', c[1:])}" for c in (batchnorms, nodes)),
            _pair(".0%", share),
            f"{error:.0e}",
        ]

    rows = []
    for group, members in grouped(models).items():
        rows += [*(row(model.name, [model]) for model in members), row(f"**{group}**", members)]
    print_table(["model", "BatchNorms", "nodes", "multiplications left", "error"], rows)


def _print_speedups(models: list[Model]) -> None:
    def pairs(members: list[Model]) -> list[str]:
        by_runtime = (zip(*(m.speedups(runtime) for m in members), strict=True) for runtime in RUNTIMES)
        return [_pair(".2f", map(geometric_mean, columns)) for columns in by_runtime]

    rows = []
    for group, members in grouped(models).items():
        rows += [[m.name, f"{m.milliseconds['on']:.3g}", *pairs([m])] for m in members]
        rows.append([f"**{group}**", "", *pairs(members)])
    print_table(["model", "original, ms", "optimizer on", "optimizer off", "OpenVINO"], rows)
    print_table(
        ["model", "by", "optimizer on", "optimizer off", "OpenVINO"],
        (
            [model.name, tool, *_cells(".2f", result.speedup.values())]
            for model in models
            for tool, result in model.results.items()
            if tool not in TOOLS
        ),
    )


def _print_usage(models: list[Model]) -> None:
    def row(tool: str) -> list[str]:
        results = [model.results[tool] for model in models if tool in model.results]
        costs = zip(*((r.call_seconds, r.process_seconds, r.mebibytes) for r in results), strict=True)
        return [tool, *map(format, map(geometric_mean, costs), (".3f", ".2f", ".0f"))]

    print_table(["tool", "Python call, s", "whole process, s", "peak MiB"], map(row, TOOLS))


def _print_lead(models: list[Model]) -> None:
    """How many times as fast as onnxslim's the Python call is."""

    def row(name: str, members: list[Model]) -> list[str]:
        timed = [model.results for model in members if "onnxslim" in model.results]
        leads = ([each["onnxslim"].call_seconds / each[tool].call_seconds for each in timed] for tool in tools)
        return [name, *(f"{geometric_mean(lead):.2f} ({min(lead):.1f} to {max(lead):.1f})" for lead in leads if lead)]

    tools = ("bnfold --no-verify", "bnfold")
    print_table(["group", *tools], (row(*group) for group in (grouped(models) | {"**all**": models}).items()))
