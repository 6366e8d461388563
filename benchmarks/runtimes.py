"""Error and latency of several versions of one model, on each runtime. Nothing here comes from bnfold."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import openvino

Feed = dict[str, np.ndarray]
Outputs = list[np.ndarray]
Run = Callable[[], Outputs]  # a loaded model, with its input

_BLOCKS = 3
_ROUNDS = 2  # at least, in each block
_SECONDS_PER_MODEL = 0.1


def in_onnxruntime(path: Path, feed: Feed, optimize: bool = True) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def in_openvino(path: Path, feed: Feed) -> Run:
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feed).to_tuple())


RUNTIMES = {"on": in_onnxruntime, "off": partial(in_onnxruntime, optimize=False), "OpenVINO": in_openvino}


def compare(
    runtime: str, shape: tuple[int, ...], original: Path, others: list[Path]
) -> tuple[float, list[float], list[float]]:
    """On noise, for models with one input: the original's milliseconds, and each other's speed-up and error."""
    feed = {inputs_of(original)[0].name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    load = partial(RUNTIMES[runtime], feed=feed)
    milliseconds, speedups, (wanted, *results) = race([partial(load, path) for path in (original, *others)])
    peak = max(np.abs(wanted[0]).max(), 1e-30)
    return milliseconds, speedups, [float(np.abs(result[0] - wanted[0]).max() / peak) for result in results]


def inputs_of(path: Path) -> list[onnx.ValueInfoProto]:
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def race(loaders: list[Callable[[], Run]]) -> tuple[float, list[float], list[Outputs]]:
    """The first model's milliseconds, each other model's speed-up over it, and the outputs of them all."""
    rng, blocks = np.random.default_rng(0), []
    for _ in range(_BLOCKS):
        # Where a session's memory happens to lie changes its speed by several percent, so each block starts afresh.
        runs = {index: loaders[index]() for index in rng.permutation(len(loaders)).tolist()}
        outputs = [runs[index]() for index in range(len(loaders))]
        blocks.append(_time_block(runs, rng))
        del runs
    speedups = np.median([np.median(block[:, :1] / block[:, 1:], axis=0) for block in blocks], axis=0)
    return 1000 * float(np.median(np.concatenate(blocks)[:, 0])), speedups.tolist(), outputs


def _time_block(runs: dict[int, Run], rng: np.random.Generator) -> np.ndarray:
    """In CPU time, which other programs disturb less. With one thread it is the latency too."""
    rounds: list[np.ndarray] = []
    deadline = time.process_time() + _SECONDS_PER_MODEL * len(runs)
    while len(rounds) < _ROUNDS or time.process_time() < deadline:
        rounds.append(np.empty(len(runs)))
        for index in rng.permutation(len(runs)):
            runs[index]()  # brings its weights back into the cache
            start = time.process_time()
            runs[index]()
            rounds[-1][index] = time.process_time() - start
    return np.array(rounds)
