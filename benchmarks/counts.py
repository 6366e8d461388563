"""How much a model computes. Nothing here comes from bnfold."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.results import Result

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def count(path: Path, shape: tuple[int, ...]) -> Result:
    """The multiplications are those of the layers, going by the shapes that one run gives."""
    model = onnx.load(path)
    kinds = [node.op_type for node in model.graph.node if node.op_type not in ("Constant", "Identity")]
    layers = [node for node in model.graph.node if node.op_type in _LAYERS]
    names = list({name for node in layers for name in (*node.input[:2], node.output[0])})
    model.graph.node.extend(onnx.helper.make_node("Shape", [name], [f"shape of {name}"]) for name in names)
    model.graph.output.extend(onnx.ValueInfoProto(name=f"shape of {name}") for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {session.get_inputs()[0].name: np.zeros(shape, np.float32)}
    shapes = dict(zip(names, session.run([f"shape of {name}" for name in names], feeds), strict=True))

    def multiplications(node: onnx.NodeProto) -> int:
        x, weights, y = (shapes[name] for name in (*node.input[:2], node.output[0]))
        each = weights[1:].prod() if node.op_type.startswith("Conv") else x[-1]
        return int((x if node.op_type == "ConvTranspose" else y).prod() * each)

    return Result(kinds.count("BatchNormalization"), len(kinds), sum(map(multiplications, layers)))
