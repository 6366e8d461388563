"""Error and latency of several versions of one model, on each runtime. Nothing here comes from bnfold."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

Run = Callable[[np.ndarray], np.ndarray]

_ROUNDS = 15
_SECONDS_PER_MODEL = 0.5


def _onnxruntime(optimise: bool, path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"input": x})[0]


def _openvino(path: Path) -> Run:
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x])[0]


RUNTIMES = {"on": partial(_onnxruntime, True), "off": partial(_onnxruntime, False), "OpenVINO": _openvino}


def compare(runtime: str, original: Path, others: list[Path]) -> tuple[float, list[float], list[float]]:
    """The original's milliseconds, and each other model's speed-up and relative error."""
    shape = onnxruntime.InferenceSession(original).get_inputs()[0].shape
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    runs = [RUNTIMES[runtime](path) for path in (original, *others)]
    wanted, *results = (run(x) for run in runs)
    errors = [float(np.abs(result - wanted).max() / np.abs(wanted).max()) for result in results]
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + _SECONDS_PER_MODEL * len(runs)
    while len(rounds) < _ROUNDS or time.perf_counter() < deadline:
        rounds.append(np.empty(len(runs)))
        for index in rng.permutation(len(runs)):
            runs[index](x)  # brings its weights back into the cache
            start = time.perf_counter()
            runs[index](x)
            rounds[-1][index] = time.perf_counter() - start
    seconds = np.array(rounds)
    return 1000 * float(np.median(seconds[:, 0])), np.median(seconds[:, :1] / seconds[:, 1:], axis=0).tolist(), errors
