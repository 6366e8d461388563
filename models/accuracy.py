"""Print the accuracy of ONNX models on the held_out.npz that train.py wrote beside them."""

import argparse
import os
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


def count_correct(model: Path) -> tuple[int, int]:
    options = onnxruntime.SessionOptions()
    # Otherwise onnxruntime folds BatchNorm itself, and the comparison would show nothing.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    with np.load(model.with_name("held_out.npz")) as data:
        (scores,) = session.run(None, {session.get_inputs()[0].name: data["images"]})
        return int((scores.argmax(1) == data["labels"]).sum()), len(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.onnx")
    for model in parser.parse_args().models:
        for path in (model, model.with_name("held_out.npz")):
            if not path.is_file():
                parser.error(f"{path} is missing")
        correct, total = count_correct(model)
        print(f"{model}: {correct / total:.2%} ({correct} of {total} held-out digits)")
