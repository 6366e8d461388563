"""Time single kernels in float and in int8 with onnxruntime's profiler, as for bnfold/quantization/costs.py."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from onnx import numpy_helper

from benchmarks.costs import Graph
from benchmarks.usage import print_table

_RUNS = 30
_STEP = np.float32(1 / 128)
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "Transpose", "ReorderInput", "ReorderOutput"}


class Kernel(Graph):
    """In int8, the input and each result are rounded, so that onnxruntime chooses its int8 kernels."""

    def __init__(self, channels: int, size: int, in_int8: bool) -> None:
        super().__init__(1, channels, size, size)
        self.in_int8 = in_int8
        self.input = self.rounded().last

    def rounded(self) -> "Kernel":
        for op_type in ("QuantizeLinear", "DequantizeLinear") if self.in_int8 else ():
            self.add(op_type, _STEP, np.uint8(128))
        return self

    def then(self, op_type: str, *operands: object, **attributes: object) -> "Kernel":
        self.add(op_type, *operands, **attributes)
        return self.rounded()

    def layer(self, outputs: int, taps: int, group: int = 1, stride: int = 1) -> "Kernel":
        codes = np.random.default_rng(0).integers(-64, 64, (outputs, self.channels // group, taps, taps), np.int8)
        weights: object = codes * _STEP
        if self.in_int8:
            self.weights.append(numpy_helper.from_array(codes, "codes"))
            steps, zero_points = np.full(outputs, _STEP), np.zeros(outputs, np.int8)
            weights = self.add("DequantizeLinear", steps, zero_points, source="codes", axis=0).last
        return self.then("Conv", weights, source=self.input, group=group, pads=[taps // 2] * 4, strides=[stride] * 2)


# For each: the channels and the side of its input, and how it is built.
KERNELS: dict[str, tuple[int, int, Callable[[Kernel], Kernel]]] = {
    "3x3 Conv to 64": (64, 56, lambda k: k.layer(64, 3)),
    "1x1 Conv to 96": (16, 112, lambda k: k.layer(96, 1)),
    "first 3x3 Conv to 32, stride 2": (3, 224, lambda k: k.layer(32, 3, stride=2)),
    "the same on 4 channels": (4, 224, lambda k: k.layer(32, 3, stride=2)),
    "3x3 Conv in 32 groups": (128, 28, lambda k: k.layer(128, 3, group=32)),
    "depthwise 1x1": (240, 28, lambda k: k.layer(240, 1, group=240)),
    "depthwise 3x3": (240, 28, lambda k: k.layer(240, 3, group=240)),
    "depthwise 5x5": (240, 28, lambda k: k.layer(240, 5, group=240)),
    "depthwise 3x3, narrow": (32, 112, lambda k: k.layer(32, 3, group=32)),
    "depthwise 5x5, unaligned": (72, 28, lambda k: k.layer(72, 5, group=72)),
    "depthwise 5x5, aligned": (80, 28, lambda k: k.layer(80, 5, group=80)),
    "Add": (240, 28, lambda k: k.then("Add", k.input)),
    "Mul": (240, 28, lambda k: k.then("Mul", k.input)),
    "SiLU": (240, 28, lambda k: k.then("Sigmoid").then("Mul", k.input)),
    "GlobalAveragePool": (240, 28, lambda k: k.then("GlobalAveragePool")),
    "Resize, twice as large": (96, 40, lambda k: k.then("Resize", "", np.float32([1, 1, 2, 2]))),
}


def microseconds(path: Path, shape: tuple[int, ...]) -> tuple[int, int]:
    """The best times of the model's own kernels, and of the conversions of type and layout around them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling, options.profile_file_prefix = 1, True, str(path)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    for _ in range(_RUNS):
        session.run(None, feed)
    times = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"].endswith("_kernel_time"):
            times[event["name"], event["args"]["op_name"]].append(event["dur"])
    converting = sum(min(runs) for (_, op_type), runs in times.items() if op_type in _CONVERSIONS)
    return sum(map(min, times.values())) - converting, converting


if __name__ == "__main__":
    rows = []
    with TemporaryDirectory() as scratch:
        for name, (channels, size, build) in KERNELS.items():
            graphs = (build(Kernel(channels, size, in_int8)) for in_int8 in (False, True))
            in_float, in_int8 = (microseconds(each.save(Path(scratch, "kernel.onnx")), each.shape) for each in graphs)
            rows.append([name, f"{channels}x{size}x{size}", in_float[0], *in_int8])
    print_table(["kernel", "input", "float, us", "int8, us", "to int8 and back, us"], rows)
