"""What a model costs to run and to store."""

import math

import onnx_ir as ir

from bnfold.algebra.dims import Dim, fixed, product, substituted
from bnfold.graph.analysis import Analysis
from bnfold.graph.interface import fed_inputs
from bnfold.graph.nodes import all_nodes, attribute, op, operand
from bnfold.graph.operators import Tag, has
from bnfold.graph.storage import every_graph, info_of, stored_in

NOMINAL_SIZE = 224  # stands in for a dynamic dimension other than the batch's
_SETTINGS = (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.STRING)


def count_multiplications(model: ir.Model, analysis: Analysis) -> int | None:
    """Those of the layers, for one sample. None if some layer's size is not known."""
    layers = [node for node in all_nodes(model) if has(node, Tag.LAYER) and node.outputs]
    shapes = nominal_shapes(model, analysis)
    sizes = {d: n for x, shape in shapes.items() for d, n in zip(analysis.shape(x) or (), shape, strict=True)}
    counts = fixed((count := multiplications(analysis, node)) and substituted(count, sizes) for node in layers)
    if counts is None and shapes:  # not every size is a multiple of the inputs'
        assumed = Analysis(model, shapes)
        counts = fixed(multiplications(assumed, node) for node in layers)
    return None if counts is None else sum(counts)


def count_parameters(model: ir.Model) -> int:
    stored = [value.const_value for graph in every_graph(model) for value in graph.initializers.values()]
    stored += [stored_in(node) for node in all_nodes(model) if op(node) == "Constant"]
    infos = (info_of(tensor) for tensor in stored if tensor is not None)
    return sum(math.prod(fixed(shape) or ()) for dtype, shape in infos if dtype not in _SETTINGS)


def nominal_shapes(model: ir.Model, analysis: Analysis) -> dict[ir.Value, tuple[int, ...]]:
    """The sizes at which inputs with dynamic ones are counted."""
    shapes = {value: analysis.shape(value) or () for value in fed_inputs(model.graph)}
    return {
        value: tuple(d if isinstance(d, int) else NOMINAL_SIZE if axis else 1 for axis, d in enumerate(shape))
        for value, shape in shapes.items()
        if fixed(shape) is None
    }


def multiplications(analysis: Analysis, node: ir.Node) -> Dim | None:
    values = operand(node, 0), operand(node, 1), node.outputs[0]
    x, weight, y = (analysis.shape(value) if value else None for value in values)
    if not x or not weight or y is None:
        return None
    if node.op_type in ("Conv", "ConvTranspose"):
        return product((*(y if node.op_type == "Conv" else x), *weight[1:]))
    return product((*y, x[0 if attribute(node, "transA") else -1]))
