"""Making a model round differently, to see how far rounding alone moves its tensors."""

import math
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from bnfold.algebra.dims import fixed
from bnfold.check.properties import TensorProperties
from bnfold.check.runtime import Feeds
from bnfold.files.structure import graphs_of
from bnfold.graph.operators import Tag, tagged
from bnfold.graph.view import PRECISION_OF

# The noise, in units of each type's epsilon. Long sums lose several, but onnxruntime sums float16 in float32.
_STEPS = {np.dtype(np.float16): 2, np.dtype(np.float32): 32, np.dtype(np.float64): 32}
_SIGMOID_STEP = 2.0**-23  # onnxruntime adds 1/2 last, so even a tiny Sigmoid has this absolute error
_DRAWS = 1000  # keeps the seeds of one draw apart from those of the next
_LARGE, _STARTS = 2**12, 2**16


def add_noise(properties: Mapping[str, TensorProperties], least: float, draw: int, model: onnx.ModelProto) -> Feeds:
    """Add relative noise to each number that the model rounds: as large as rounding errors, and at least `least`.

    Returns the noise that must be fed to the model.
    """
    bodies = list(graphs_of(model.graph, *model.functions))
    rounding = tagged(Tag.ROUNDS, Tag.ACCUMULATES)
    rounded = {name for body in bodies for node in body.node if node.op_type in rounding for name in node.output}
    noise = _Noise(properties, least, draw)

    def is_float_data(name: str) -> bool:
        return properties[name].is_data and properties[name].dtype in PRECISION_OF

    for number, body in reversed(list(enumerate(bodies))):  # inner ones first, as nodes are about to be copied
        nodes: list[onnx.NodeProto] = []
        renamed: dict[str, str] = {}
        for node in body.node:
            for index, name in enumerate(node.input):
                # Where the terms of a sum cancel, their own rounding matters, so its inputs get noise too.
                if is_float_data(name) and (name in rounded or node.op_type in tagged(Tag.ACCUMULATES)):
                    if name not in renamed:
                        renamed[name] = f"{name} (noise {number})"
                        nodes += noise.relative(name, renamed[name], can_be_fed=number == 0)
                    node.input[index] = renamed[name]
            nodes.append(node)
            if node.op_type == "Sigmoid" and is_float_data(name := node.output[0]):
                node.output[0] = f"{name} (plain)"
                nodes += noise.drawn(node.output[0], f"{name} (step)", properties[name].dtype, _SIGMOID_STEP)
                nodes.append(helper.make_node("Add", [node.output[0], f"{name} (step)"], [name]))
        del body.node[:]
        body.node.extend(nodes)
    return noise.feeds()


class _Noise:
    """Makes the nodes that add noise."""

    def __init__(self, properties: Mapping[str, TensorProperties], least: float, draw: int) -> None:
        self._properties, self._least, self._draw = properties, least, draw
        self._seeds = count(float(draw), _DRAWS)
        self._fed: dict[str, tuple[int, ...]] = {}

    def relative(self, old: str, new: str, can_be_fed: bool) -> list[onnx.NodeProto]:
        dtype, shape = self._properties[old].dtype, fixed(self._properties[old].shape or (None,))
        noise, scaled = f"{new} (noise)", f"{new} (scaled)"
        # onnxruntime takes longer to draw a large tensor than to convolve it.
        if can_be_fed and dtype == ir.DataType.FLOAT and shape and math.prod(shape) >= _LARGE:
            self._fed[noise] = shape
            return [helper.make_node("Mul", [old, noise], [new])]
        nodes = self.drawn(old, noise, dtype, self._size(PRECISION_OF[dtype].dtype))
        return [*nodes, helper.make_node("Mul", [old, noise], [scaled]), helper.make_node("Add", [old, scaled], [new])]

    def drawn(self, like: str, new: str, dtype: ir.DataType, size: float) -> list[onnx.NodeProto]:
        drawn, seed = f"{new} (drawn)", next(self._seeds)
        return [
            helper.make_node("RandomUniformLike", [like], [drawn], low=-size, high=size, seed=seed, dtype=1),
            helper.make_node("Cast", [drawn], [new], to=int(dtype)),
        ]

    def feeds(self) -> Feeds:
        """Factors near 1. Each tensor's are a view into one array, from a random start."""
        if not self._fed:
            return {}
        rng, size = np.random.default_rng(self._draw), self._size(np.dtype(np.float32))
        factors = rng.uniform(1 - size, 1 + size, max(map(math.prod, self._fed.values())) + _STARTS).astype(np.float32)
        views = {name: factors[rng.integers(_STARTS) :] for name in self._fed}
        return {name: views[name][: math.prod(shape)].reshape(shape) for name, shape in self._fed.items()}

    def _size(self, dtype: np.dtype[Any]) -> float:
        return max(_STEPS[dtype] * float(np.finfo(dtype).eps), self._least)
