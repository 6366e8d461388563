"""Build the zoo, run bnfold and its peers on it, and print the results as Markdown."""

import argparse
import sys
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

_REPEATS = {"bnfold": 2, "bnfold --no-verify": 2, "onnxslim": 2}  # the tools whose times are compared


def _fastest(tool: str, target: Path, *command: object) -> Usage:
    usages = []
    for _ in range(_REPEATS.get(tool, 1)):
        target.unlink(missing_ok=True)
        usages.append(usage_of(sys.executable, "-m", *command))
    return min(usages)


def _run_tool(tool: str, source: Path, target: Path, shape: tuple[int, ...]) -> Result | None:
    call = process = _fastest(tool, target, "benchmarks.tools", tool, source, target)
    if tool.startswith("bnfold"):
        process = _fastest(tool, target, "bnfold", "fold", source, "-o", target, *tool.split()[1:])
    if failure := next((usage for usage in (call, process) if usage.status), None):
        print(f"{tool} fails on {source.stem}: {failure.last_line}", file=sys.stderr)
        return None
    costs = {"call_seconds": float(call.last_line), "process_seconds": process.seconds, "mebibytes": process.mebibytes}
    return replace(count(target, shape), **costs)


def measure(source: Path, scratch: Path, with_latency: bool) -> Model:
    declared = (dim.dim_value for dim in onnx.load(source).graph.input[0].type.tensor_type.shape.dim)
    shape = zoo.SHIPPED[source.stem][1] if source.stem in zoo.SHIPPED else tuple(declared)
    paths = {tool: scratch / f"{number}.onnx" for number, tool in enumerate(TOOLS)}
    results = {tool: result for tool, path in paths.items() if (result := _run_tool(tool, source, path, shape))}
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
