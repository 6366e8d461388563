"""Print the accuracy, size and latency of ONNX models, on the held_out.npz that train.py wrote beside them."""

import argparse
import os
import timeit
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

BATCH = 32


def _open(model: Path, optimize: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def count_correct(model: Path) -> tuple[int, int]:
    """With onnxruntime's optimizer off, as it would fold BatchNorm itself. An int8 model needs it for its kernels."""
    session = _open(model, optimize=model.name.endswith(".int8.onnx"))
    with np.load(model.with_name("held_out.npz")) as data:
        (scores,) = session.run(None, {session.get_inputs()[0].name: data["images"]})
        return int((scores.argmax(1) == data["labels"]).sum()), len(scores)


def milliseconds(model: Path) -> float:
    """The best time for one batch, on one thread and with the optimizer on."""
    session = _open(model, optimize=True)
    with np.load(model.with_name("held_out.npz")) as data:
        feeds = {session.get_inputs()[0].name: data["images"][:BATCH]}
    return 1000 * min(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=50))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.onnx")
    models = parser.parse_args().models
    for path in (*models, *(model.with_name("held_out.npz") for model in models)):
        if not path.is_file():
            parser.error(f"{path} is missing")
    print(f"{'model':22}{'held-out digits':>20}{'size':>10}{f'batch of {BATCH}':>14}")
    for model in models:
        correct, total = count_correct(model)
        accuracy = f"{correct}/{total}, {correct / total:.2%}"
        print(f"{model.name:22}{accuracy:>20}{model.stat().st_size / 1000:7.0f} kB{milliseconds(model):11.2f} ms")
