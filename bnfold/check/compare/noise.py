"""Making a model round differently, to see how far rounding alone moves its tensors."""

from collections.abc import Iterator, Mapping
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir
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
_SIGMOID_STEP = 2.0**-23  # onnxruntime computes it as an offset from 1/2, however small it is
_DRAWS = 1000  # keeps the seeds of one draw apart from those of the next


def add_noise(traits: Mapping[str, Traits], least: float, draw: int, model: onnx.ModelProto) -> None:
    """Move each number that the model rounds by a random share of itself, of rounding's size or else up to `least`."""
    bodies = list(graphs_of(model.graph, *model.functions))
    rounded = {name for body in bodies for node in body.node if node.op_type in _ROUNDING for name in node.output}
    seeds = count(float(draw), _DRAWS)

    def is_float_data(name: str) -> bool:
        return traits[name].is_data and traits[name].dtype in PRECISION_OF

    def noisy(old: str, new: str, dtype: ir.DataType, step: float | None = None) -> Iterator[onnx.NodeProto]:
        """Nodes that make `new` of `old`. The noise is in proportion to each number, unless a `step` is given."""
        own = PRECISION_OF[dtype].dtype
        size = step or max(_STEPS[own] * float(np.finfo(own).eps), least)
        drawn, cast, scaled = (f"{new} ({stage})" for stage in ("drawn", "cast", "scaled"))
        yield helper.make_node("RandomUniformLike", [old], [drawn], low=-size, high=size, seed=next(seeds), dtype=1)
        yield helper.make_node("Cast", [drawn], [cast], to=int(dtype))
        yield from [] if step else [helper.make_node("Mul", [old, cast], [scaled])]
        yield helper.make_node("Add", [old, cast if step else scaled], [new])

    for number, body in reversed(list(enumerate(bodies))):  # inner ones first, as nodes are about to be copied
        nodes: list[onnx.NodeProto] = []
        renamed: dict[str, str] = {}
        for node in body.node:
            for index, name in enumerate(node.input):
                if is_float_data(name) and (name in rounded or node.op_type in _SUMS):
                    if name not in renamed:
                        nodes += noisy(name, renamed.setdefault(name, f"{name} (noise {number})"), traits[name].dtype)
                    node.input[index] = renamed[name]
            nodes.append(node)
            if node.op_type == "Sigmoid" and is_float_data(name := node.output[0]):
                node.output[0] = f"{name} (plain)"
                nodes += noisy(node.output[0], name, traits[name].dtype, _SIGMOID_STEP)
        del body.node[:]
        body.node.extend(nodes)
