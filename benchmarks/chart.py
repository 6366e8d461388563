"""The README's picture, from the file that `python -m benchmarks.int8 --json` writes."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

# For each tool of the results: its label and its color.
_FLOAT = {"bnfold fold": ("bnfold", "tab:blue"), "onnxslim": ("onnxslim", "0.45")}
_INT8 = {"bnfold": ("bnfold", "tab:blue"), "onnxruntime": ("onnxruntime's quantizer", "0.75"), "NNCF": ("NNCF", "tan")}
_PANELS = [
    ("Speed-up in float", _FLOAT, "speedup", "%.2fx"),
    ("Speed-up in int8", _INT8, "speedup", "%.2fx"),
    ("Top-1 agrees with float, in int8", _INT8, "agreement", "%.0f%%"),
]
_GROUP_HEIGHT = 0.8
_LONGEST = {"speedup": 2, "agreement": 100}  # a longer bar is cut off, and its label gives the value


def draw(results: list[dict], path: Path) -> None:
    models = list(dict.fromkeys(result["model"] for result in results))
    figure = Figure(figsize=(11, 1.2 + 0.5 * len(models)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    panels[0].sharex(panels[1])
    for axes, (title, tools, field, form) in zip(panels, _PANELS, strict=True):
        height = _GROUP_HEIGHT / len(_INT8)
        for index, (tool, (label, color)) in enumerate(tools.items()):
            values = [result[field] for result in results if result["tool"] == tool]
            places = np.arange(len(models)) + (index - (len(tools) - 1) / 2) * height
            bars = axes.barh(places, np.minimum(values, _LONGEST[field]), height, color=color, label=label)
            axes.bar_label(bars, [form % value for value in values], padding=2, size=8)
        axes.set_title(title, size=11)
        axes.margins(x=0.2, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    legend = {bars.get_label(): bars for axes in panels for bars in axes.containers}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    panels[0].set_yticks(range(len(models)), models)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.results.read_text()), arguments.picture)
