"""Error and latency of several versions of one model, on each runtime. Nothing here comes from bnfold."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

Run = Callable[[np.ndarray], np.ndarray]

_BLOCKS = 3
_ROUNDS = 2  # at least, in each block
_SECONDS_PER_MODEL = 0.1


def _onnxruntime(optimize: bool, path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def _openvino(path: Path) -> Run:
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x])[0]


RUNTIMES = {"on": partial(_onnxruntime, True), "off": partial(_onnxruntime, False), "OpenVINO": _openvino}


def compare(
    runtime: str, shape: tuple[int, ...], original: Path, others: list[Path]
) -> tuple[float, list[float], list[float]]:
    """The original's milliseconds, and each other model's speed-up and relative error."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    paths, blocks = [original, *others], []
    for _ in range(_BLOCKS):
        # Where a session's memory happens to lie changes its speed by several percent, so each block starts afresh.
        runs = {index: RUNTIMES[runtime](paths[index]) for index in rng.permutation(len(paths)).tolist()}
        wanted, *results = (runs[index](x) for index in range(len(paths)))
        blocks.append(_time_block(runs, x, rng))
        del runs
    errors = [float(np.abs(result - wanted).max() / max(np.abs(wanted).max(), 1e-30)) for result in results]
    speedups = np.median([np.median(block[:, :1] / block[:, 1:], axis=0) for block in blocks], axis=0)
    return 1000 * float(np.median(np.concatenate(blocks)[:, 0])), speedups.tolist(), errors


def _time_block(runs: dict[int, Run], x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + _SECONDS_PER_MODEL * len(runs)
    while len(rounds) < _ROUNDS or time.perf_counter() < deadline:
        rounds.append(np.empty(len(runs)))
        for index in rng.permutation(len(runs)):
            runs[index](x)  # brings its weights back into the cache
            start = time.perf_counter()
            runs[index](x)
            rounds[-1][index] = time.perf_counter() - start
    return np.array(rounds)
