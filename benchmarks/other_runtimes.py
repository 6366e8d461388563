"""Loading a model in OpenCV, MNN, ncnn and tract, in float32 on one thread. Conversions are kept beside the model."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import _tools as mnn_tools  # MNN's converter, without the command around it, which uploads usage logs
import cv2
import MNN
import ncnn
import numpy as np
import onnx
import tract

from benchmarks.runtimes import Feed, Outputs, Run


def in_opencv(path: Path, feed: Feed) -> Run:
    cv2.setNumThreads(1)
    net, names = cv2.dnn.readNetFromONNX(str(path)), _output_names(path)

    def run() -> Outputs:
        for name, array in feed.items():
            net.setInput(array, name)
        return list(net.forward(names))

    return run


def in_mnn(path: Path, feed: Feed) -> Run:
    if not (converted := path.with_suffix(".mnn")).exists():
        mnn_tools.mnnconvert(["", "-f", "ONNX", "--modelFile", str(path), "--MNNModel", str(converted)])
    module = MNN.nn.load_module_from_file(str(converted), list(feed), _output_names(path), thread_num=1)

    def variable(array: np.ndarray) -> MNN.expr.Var:
        if array.dtype.kind == "f":
            return MNN.expr.const(array.astype(np.float32), array.shape, MNN.expr.NCHW, MNN.expr.float)
        return MNN.expr.const(array.astype(np.int32), array.shape, MNN.expr.NCHW, MNN.expr.int)

    inputs = [variable(array) for array in feed.values()]
    return lambda: [np.array(MNN.expr.convert(y, MNN.expr.NCHW).read()) for y in module.forward(inputs)]


def in_ncnn(path: Path, feed: Feed) -> Run:
    if not (script := path.with_name(f"{path.stem}_ncnn.py")).exists():
        pnnx = Path(find_spec("pnnx").origin).with_name("pnnx")  # the package around it would import torch
        shapes = ",".join(f"{list(x.shape)}{x.dtype.kind}{8 * x.itemsize}".replace(" ", "") for x in feed.values())
        subprocess.run([pnnx, path.name, f"inputshape={shapes}", "fp16=0"], cwd=path.parent, check=True)
    # Only the script that pnnx writes says which axis of each input and output is the batch.
    batch_axes = dict(re.findall(r"(\w+)\.numpy\(\W*batch_index=(\d+)", script.read_text()))
    net = ncnn.Net()
    net.opt.num_threads = 1
    for setting in ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage"):
        setattr(net.opt, setting, False)
    if net.load_param(str(path.with_suffix(".ncnn.param"))) or net.load_model(str(path.with_suffix(".ncnn.bin"))):
        raise RuntimeError("ncnn cannot load what pnnx wrote")

    def layout(name: str) -> dict[str, int]:
        return {"batch_index": int(batch_axes[name])} if name in batch_axes else {}

    def run() -> Outputs:
        with net.create_extractor() as extractor:
            for index, array in enumerate(feed.values()):
                extractor.input(f"in{index}", ncnn.Mat(array, **layout(f"in{index}")).clone())
            return [np.array(extractor.extract(name)[1].numpy(**layout(name))) for name in outputs]

    outputs = [f"out{index}" for index in range(len(_output_names(path)))]
    return run


def in_tract(path: Path, feed: Feed) -> Run:
    model = tract.onnx().load(path)
    for index, x in enumerate(feed.values()):
        model.set_input_fact(index, ",".join([*map(str, x.shape), f"{x.dtype.kind}{8 * x.itemsize}"]))
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    runnable = model.into_model().into_runnable()
    return lambda: [np.array(y.to_numpy()) for y in runnable.run(list(feed.values()))]


def _output_names(path: Path) -> list[str]:
    return [value.name for value in onnx.load(path, load_external_data=False).graph.output]
