"""Making a model round differently, to see how far rounding alone moves its tensors."""

from collections.abc import Iterator, Mapping
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from bnfold.check.properties import TensorProperties
from bnfold.files.structure import graphs_of
from bnfold.graph.operators import Tag, tagged
from bnfold.graph.view import PRECISION_OF

# The noise, in units of each type's epsilon. Long sums lose several, but onnxruntime sums float16 in float32.
_STEPS = {np.dtype(np.float16): 2, np.dtype(np.float32): 32, np.dtype(np.float64): 32}
_SIGMOID_STEP = 2.0**-23  # onnxruntime adds 1/2 last, so even a tiny Sigmoid has this absolute error
_DRAWS = 1000  # keeps the seeds of one draw apart from those of the next


def add_noise(properties: Mapping[str, TensorProperties], least: float, draw: int, model: onnx.ModelProto) -> None:
    """Add relative noise to each number that the model rounds: as large as rounding errors, and at least `least`."""
    bodies = list(graphs_of(model.graph, *model.functions))
    rounding = tagged(Tag.ROUNDS, Tag.ACCUMULATES)
    rounded = {name for body in bodies for node in body.node if node.op_type in rounding for name in node.output}
    seeds = count(float(draw), _DRAWS)

    def is_float_data(name: str) -> bool:
        return properties[name].is_data and properties[name].dtype in PRECISION_OF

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
                # Where the terms of a sum cancel, their own rounding matters, so its inputs get noise too.
                if is_float_data(name) and (name in rounded or node.op_type in tagged(Tag.ACCUMULATES)):
                    if name not in renamed:
                        renamed[name] = f"{name} (noise {number})"
                        nodes += noisy(name, renamed[name], properties[name].dtype)
                    node.input[index] = renamed[name]
            nodes.append(node)
            if node.op_type == "Sigmoid" and is_float_data(name := node.output[0]):
                node.output[0] = f"{name} (plain)"
                nodes += noisy(node.output[0], name, properties[name].dtype, _SIGMOID_STEP)
        del body.node[:]
        body.node.extend(nodes)
