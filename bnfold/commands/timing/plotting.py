"""The picture of `bench --plot`."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bnfold.errors import BadInput
from bnfold.files.atomic import replacing
from bnfold.reports import BenchReport
from bnfold.text import printable

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_COLORS = {"before": "tab:gray", "after": "tab:blue"}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise BadInput(f"cannot plot to {path}: its name must end in one of {', '.join(_FORMATS)}")


def draw(report: BenchReport, names: tuple[str, str], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    timings = {"on": report.optimiser_on, "off": report.optimiser_off}
    for axes, (state, timing) in zip(figure.subplots(1, 2), timings.items(), strict=True):
        latencies = (timing.before, timing.after)
        # The slowest runs go into the last bin, as a few of them would squash the rest.
        low, high = min(min(each.runs_ms) for each in latencies), 1.1 * max(each.p95_ms for each in latencies)
        bins = min(max(len(timing.before.runs_ms), 20), 80)
        axes.locator_params("y", integer=True)
        for (role, color), name, latency in zip(_COLORS.items(), names, latencies, strict=True):
            label = f"{role}, {printable(Path(name).name)}: median {latency.median_ms:.3g} ms"
            axes.hist(np.minimum(latency.runs_ms, high), bins, range=(low, high), color=color, alpha=0.6, label=label)
            axes.axvline(latency.median_ms, color=color, linewidth=1)
        axes.set(
            xlabel="latency (ms); the last bar holds all slower runs",
            ylabel="runs",
            title=f"Optimizer {state}: {timing.speedup:.2f}x, {timing.verdict}",
        )
        for text in axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), frameon=False).get_texts():
            text.set_parse_math(False)
    with replacing(path) as file, warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
