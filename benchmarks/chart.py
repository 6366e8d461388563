"""The benchmark's results as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.results import Model, grouped

_PANELS = {
    "Speed-up, with onnxruntime's optimizer on": ("%.2fx", lambda model: model.speedups("on")),
    "Multiplications left": (
        "%.0f%%",
        lambda m: 100 * np.divide(m.counts("multiplications")[1:], m.original.multiplications),
    ),
    "BatchNorms left": ("%d", lambda model: model.counts("batchnorms")[1:]),
}
_BARS = [(0.2, "tab:blue", "bnfold"), (-0.2, "0.75", "best of five peers")]


def draw_chart(models: list[Model], path: Path) -> None:
    groups = grouped(models)
    figure = Figure(figsize=(11, 1 + 0.27 * len(models)), layout="constrained")
    heights = [len(members) for members in groups.values()]
    grid = figure.subplots(len(groups), len(_PANELS), sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    for row, (group, members) in zip(grid, groups.items(), strict=True):
        members.sort(key=lambda model: model.speedups("on")[0])
        places = np.arange(len(members))
        row[0].set(ylabel=group, yticks=places, yticklabels=[model.name for model in members])
        for axes, (form, values_of) in zip(row, _PANELS.values(), strict=True):
            for values, (offset, color, label) in zip(np.transpose([*map(values_of, members)]), _BARS, strict=True):
                bars = axes.barh(places + offset, values, 0.4, color=color, label=label)
                axes.bar_label(bars, fmt=form, padding=2, size=6.5)
            axes.margins(x=0.12, y=0.02)
            axes.spines[["top", "right"]].set_visible(False)
    for axes, title in zip(grid[0], _PANELS, strict=True):
        axes.set_title(title, size=11)
    grid[0, -1].legend(loc="center right", frameon=False)
    figure.align_ylabels()
    figure.savefig(path, dpi=110)
