"""Making a model round differently, to see how far rounding alone moves its tensors."""

from collections.abc import Iterator, Mapping
from itertools import count

import numpy as np
import onnx
from onnx import helper

from bnfold.check.traits import Traits
from bnfold.files.structure import graphs_of
from bnfold.graph.view import PRECISION_OF

# These round each term of a sum, which matters where the terms cancel, so what they read gets noise too.
_SUMS = frozenset(
    """AveragePool BatchNormalization Conv ConvTranspose CumSum Einsum Gemm GlobalAveragePool GroupNormalization GRU
    InstanceNormalization LayerNormalization LSTM MatMul ReduceMean ReduceSum RNN Resize""".split()
)
_ROUNDING = _SUMS | set("Add Cos Div Erf Exp Log Mul Pow Sigmoid Sin Softmax Softplus Sqrt Sub Sum Tanh".split())
# In rounding steps. A long sum is a few steps off, and onnxruntime sums float16 in float32.
_STEPS = {np.dtype(np.float16): 2, np.dtype(np.float32): 32, np.dtype(np.float64): 32}
_DRAWS = 1000  # keeps the seeds of one draw apart from those of the next


def add_noise(traits: Mapping[str, Traits], least: float, draw: int, model: onnx.ModelProto) -> None:
    """Move each number that the model rounds by a random share of itself, of rounding's size or else up to `least`."""
    bodies = list(graphs_of(model.graph, *model.functions))
    rounded = {name for body in bodies for node in body.node if node.op_type in _ROUNDING for name in node.output}
    seeds = count(draw, _DRAWS)

    def noisy(name: str, new: str) -> Iterator[onnx.NodeProto]:
        precision = PRECISION_OF[dtype := traits[name].dtype]
        size = max(_STEPS[precision.dtype] * float(np.finfo(precision.dtype).eps), least)
        settings = {"low": -size, "high": size, "seed": float(next(seeds)), "dtype": onnx.TensorProto.FLOAT}
        yield helper.make_node("RandomUniformLike", [name], [f"{new} draw"], None, None, None, None, **settings)
        yield helper.make_node("Cast", [f"{new} draw"], [f"{new} share"], to=int(dtype))
        yield helper.make_node("Mul", [name, f"{new} share"], [f"{new} step"])
        yield helper.make_node("Add", [name, f"{new} step"], [new])

    for number, body in reversed(list(enumerate(bodies))):  # inner ones first, as nodes are about to be copied
        nodes: list[onnx.NodeProto] = []
        renamed: dict[str, str] = {}
        for node in body.node:
            for index, name in enumerate(node.input):
                is_float_data = traits[name].is_data and traits[name].dtype in PRECISION_OF
                if is_float_data and (name in rounded or node.op_type in _SUMS):
                    if name not in renamed:
                        nodes += noisy(name, renamed.setdefault(name, f"{name} (noise {number})"))
                    node.input[index] = renamed[name]
            nodes.append(node)
        del body.node[:]
        body.node.extend(nodes)
