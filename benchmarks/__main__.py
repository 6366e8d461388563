"""Build the zoo, run bnfold and its peers on it, and print the results as Markdown."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from benchmarks import zoo
from benchmarks.results import Model, Result, draw_chart, print_model, print_summary
from benchmarks.runtimes import RUNTIMES, compare
from benchmarks.tools import TOOLS
from benchmarks.usage import Usage, usage_of

_REPEATS = {"bnfold": 2, "bnfold --no-verify": 2, "onnxslim": 2}  # the tools whose times are compared


def _count_batchnorms(path: Path) -> int:
    return sum(node.op_type == "BatchNormalization" for node in onnx.load(path).graph.node)


def _fastest(tool: str, target: Path, *command: object) -> Usage:
    usages = []
    for _ in range(_REPEATS.get(tool, 1)):
        target.unlink(missing_ok=True)
        usages.append(usage_of(sys.executable, "-m", *command))
    return min(usages)


def _run_tool(tool: str, source: Path, target: Path) -> Result | None:
    call = process = _fastest(tool, target, "benchmarks.tools", tool, source, target)
    if tool.startswith("bnfold"):
        process = _fastest(tool, target, "bnfold", "fold", source, "-o", target, *tool.split()[1:])
    if failure := next((usage for usage in (call, process) if usage.status), None):
        print(f"{tool} fails on {source.stem}: {failure.last_line}", file=sys.stderr)
        return None
    return Result(_count_batchnorms(target), float(call.last_line), process.seconds, process.mebibytes)


def measure(source: Path, scratch: Path) -> Model:
    paths = {tool: scratch / f"{number}.onnx" for number, tool in enumerate(TOOLS)}
    results = {tool: result for tool, path in paths.items() if (result := _run_tool(tool, source, path))}
    if (path := source.with_suffix(".timm.onnx")).exists():
        paths["timm"], results["timm"] = path, Result(_count_batchnorms(path))
    model = Model(source.stem, _count_batchnorms(source), results)
    timed = [tool for tool in results if tool != "bnfold --no-verify"]  # it writes the same file
    for runtime in RUNTIMES:
        model.milliseconds[runtime], speedups, errors = compare(runtime, source, [paths[tool] for tool in timed])
        for tool, speedup, error in zip(timed, speedups, errors, strict=True):
            results[tool].speedup[runtime], results[tool].error[runtime] = speedup, error
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=zoo.NAMES, help="models of the zoo, or any of timm's")
    parser.add_argument("--zoo", type=Path, default=Path("build/zoo"), help="where the exported models are kept")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups into this file")
    arguments = parser.parse_args()
    sources = [zoo.build(name, arguments.zoo) for name in arguments.names]
    models = []
    for source in sources:
        with TemporaryDirectory() as scratch:
            models.append(measure(source, Path(scratch)))
        print_model(models[-1])
    print_summary(models)
    if arguments.chart:
        draw_chart(models, arguments.chart)
