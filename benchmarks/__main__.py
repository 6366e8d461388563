"""Build the zoo, run bnfold and its peers on it, and print the results as Markdown."""

import argparse
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

import bnfold
from benchmarks import zoo
from benchmarks.counts import count
from benchmarks.results import Model, Result, print_costs, print_model, print_results
from benchmarks.runtimes import RUNTIMES, compare
from benchmarks.tools import TOOLS
from benchmarks.usage import Usage, usage_of

_COMPARED = ["bnfold", "bnfold --no-verify", "onnxslim"]
_ROUNDS = 3  # for those; the other tools run once


def _fresh_run(target: Path, *command: object) -> Usage:
    target.unlink(missing_ok=True)
    return usage_of(sys.executable, "-m", *command)


def _run_tool(tool: str, source: Path, target: Path) -> tuple[float, float, float] | None:
    """The seconds of the call and of the whole process, and the peak memory."""
    call = process = _fresh_run(target, "benchmarks.tools", tool, source, target)
    if tool.startswith("bnfold"):
        process = _fresh_run(target, "bnfold", "fold", source, "-o", target, *tool.split()[1:])
    if failure := next((usage for usage in (call, process) if usage.status), None):
        print(f"{tool} fails on {source.stem}: {failure.last_line}", file=sys.stderr)
        return None
    return float(call.last_line), process.seconds, process.mebibytes


def _run_tools(source: Path, targets: dict[str, Path], shape: tuple[int, ...]) -> dict[str, Result]:
    """Each tool's result and least costs. The tools take turns, since a machine's speed drifts."""
    runs = defaultdict(list)
    for tool in [*TOOLS, *_COMPARED * (_ROUNDS - 1)]:
        runs[tool].append(_run_tool(tool, source, targets[tool]))
    least = {tool: map(min, zip(*costs, strict=True)) for tool, costs in runs.items() if all(costs)}
    return {
        tool: replace(count(targets[tool], shape), call_seconds=call, process_seconds=process, mebibytes=mebibytes)
        for tool, (call, process, mebibytes) in least.items()
    }


def measure(source: Path, scratch: Path, with_latency: bool) -> Model:
    declared = (dim.dim_value for dim in onnx.load(source).graph.input[0].type.tensor_type.shape.dim)
    shape = zoo.SHIPPED[source.stem][1] if source.stem in zoo.SHIPPED else tuple(declared)
    paths = {tool: scratch / f"{number}.onnx" for number, tool in enumerate(TOOLS)}
    results = _run_tools(source, paths, shape)
    if (path := source.with_suffix(".timm.onnx")).exists():
        paths["timm"], results["timm"] = path, count(path, shape)
    if source.stem in zoo.SHIPPED:  # these are from before the HardSwish operator
        paths[tool := "bnfold --opset 14"] = bnfold.fold(source, scratch / "14.onnx", opset=14).output
        results[tool] = count(paths[tool], shape)
    model = Model(source.stem, count(source, shape), results)
    timed = [tool for tool in results if tool != "bnfold --no-verify"]  # it writes the same file
    for runtime in RUNTIMES if with_latency else ():
        model.milliseconds[runtime], speedups, errors = compare(runtime, shape, source, [paths[tool] for tool in timed])
        for tool, speedup, error in zip(timed, speedups, errors, strict=True):
            results[tool].speedup[runtime], results[tool].error[runtime] = speedup, error
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=zoo.NAMES, help="models of the zoo, or any of timm's")
    parser.add_argument("--zoo", type=Path, default=Path("build/zoo"), help="where the exported models are kept")
    parser.add_argument("--no-latency", action="store_true", help="time only the tools, and not their results")
    arguments = parser.parse_args()
    sources = [zoo.build(name, arguments.zoo) for name in arguments.names]
    models = []
    for source in sources:
        with TemporaryDirectory() as scratch:
            models.append(measure(source, Path(scratch), not arguments.no_latency))
        print_model(models[-1])
    if not arguments.no_latency:
        print_results(models)
    print_costs(models)
