"""Which axis of a layer's stored weights is which, and what those weights tell about the layer's input."""

from collections.abc import Sequence

import onnx_ir as ir

from bnfold.algebra.dims import Dim, unknown
from bnfold.graph.nodes import attribute, op
from bnfold.graph.operators import Tag, has
from bnfold.graph.shapes import Info, meet


def output_axis(node: ir.Node) -> int:
    """The axis that runs over output channels. The other of the matrix's two runs over input channels."""
    return 0 if node.op_type == "Conv" or has(node, Tag.RECURRENT) or attribute(node, "transB") else 1


def demanded(node: ir.Node, weight: Info, info: Info) -> Info:
    """`info` with what a layer or BatchNorm demands of its input, going by its first parameter."""
    dims, shape, groups = weight.shape or (), info.shape, attribute(node, "group", 1)

    def channels(dims: Sequence[Dim]) -> Dim:
        """The first axis holds all the groups, and the second one of them."""
        return dims[0] if output_axis(node) else dims[1] * groups

    demand: Sequence[Dim | None]
    match op(node) if isinstance(groups, int) and groups > 0 else "":
        case "Conv" | "ConvTranspose" if len(dims) > 2:
            demand = [None, channels(dims), *[None] * len(dims[2:])]
        case "Gemm" if len(dims) == 2:
            demand = [None, channels(dims)][:: -1 if attribute(node, "transA") else 1]
        case "MatMul" if len(dims) > 1 and shape:
            demand = [*[None] * len(shape[1:]), channels(dims[-2:])]
        case "BatchNormalization" if len(dims) == 1 and shape:
            return Info(info.dtype, meet(shape, [None, dims[0], *[None] * len(shape[2:])]))
        case _:
            return info
    return Info(info.dtype or weight.dtype, meet(tuple(unknown() for _ in demand) if shape is None else shape, demand))
