"""How much of the file a layer's weights take up, which may be far less than they amount to."""

import math

import onnx_ir as ir

from bnfold.algebra.dims import fixed
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import op, reads


def full_bytes(analysis: Analysis, value: ir.Value) -> float:
    """What a tensor would take up if it were stored as it is."""
    dtype, shape = analysis.info(value)
    return math.prod(fixed(shape) or ()) * dtype.itemsize if dtype and dtype != ir.DataType.STRING else 0


def stored_bytes(analysis: Analysis, value: ir.Value, private: bool = False) -> float:
    """What a constant is computed from. With `private`, only as far as one reader is all that needs it."""
    total, waiting = 0.0, [value]
    for value in waiting:
        if private and (len(reads(value)) > 1 or value.is_graph_output()):
            continue
        if (node := value.producer()) is None or op(node) == "Constant":
            total += full_bytes(analysis, value)
        else:
            waiting += {x: None for x in node.inputs if x and analysis.is_constant(x) and x not in waiting}
    return total
