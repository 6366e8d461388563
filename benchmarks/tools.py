"""Each optimizer with its defaults. `python -m benchmarks.tools TOOL SOURCE TARGET` prints its time past imports."""

import sys
import time
from collections.abc import Callable
from functools import partial

Optimize = Callable[[str, str], object]


def _bnfold(verify: bool) -> Optimize:
    import onnxruntime  # noqa: F401 (bnfold imports it on first use, which would be timed)

    from bnfold import fold

    return partial(fold, verify=verify)


def _onnxruntime() -> Optimize:
    import onnxruntime

    def optimize(source: str, target: str) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = target
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    return optimize


def _onnxslim() -> Optimize:
    import onnxslim

    return onnxslim.slim


def _onnxsim() -> Optimize:
    import onnxsim

    return _on_files(lambda model: onnxsim.simplify(model)[0])


def _onnxoptimizer() -> Optimize:
    import onnxoptimizer

    return _on_files(onnxoptimizer.optimize)


def _onnxscript() -> Optimize:
    import onnxscript.optimizer

    return _on_files(onnxscript.optimizer.optimize)


def _on_files(optimize: Callable) -> Optimize:
    import onnx

    return lambda source, target: onnx.save(optimize(onnx.load(source)), target)


PEERS = {
    "onnxruntime": _onnxruntime,
    "onnxslim": _onnxslim,
    "onnxsim": _onnxsim,
    "onnxoptimizer": _onnxoptimizer,
    "onnxscript": _onnxscript,
}
TOOLS = {"bnfold": partial(_bnfold, True), "bnfold --no-verify": partial(_bnfold, False), **PEERS}

if __name__ == "__main__":
    run = TOOLS[sys.argv[1]]()
    start = time.perf_counter()
    run(*sys.argv[2:])
    print(time.perf_counter() - start)
