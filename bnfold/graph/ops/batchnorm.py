"""BatchNorm, as its own operator or spelled out as a Mul and an Add, as Keras and FrozenBatchNorm export it."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import Precision
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import BATCHNORM, attribute, describe, op, required, sole_reader
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.affine import read_arithmetic

_PARAMETERS = ("gamma", "beta", "mean", "variance")
_LONGEST = 4  # nodes, as in (x - mean) / deviation * gamma + beta


def find_batchnorms(analysis: Analysis, nodes: Iterable[ir.Node]) -> list[list[ir.Node]]:
    """The nodes of each: one, or several if it is spelled out. Raises BadInput for one that no runtime could run."""
    found = []
    for node in nodes:
        if op(node) == BATCHNORM:
            _check_norm(analysis, node)
            found.append([node])
        elif (parts := _spelled_out(analysis, node)) and not (found and found[-1][-1] in parts):
            found.append(parts)
    return found


def is_per_position(analysis: Analysis, node: ir.Node) -> bool:
    """MXNet writes spatial=0 on ordinary BatchNorms too."""
    ranks = {len(analysis.shape(value) or ()) for value in node.inputs[1:] if value}
    return attribute(node, "spatial", 1) == 0 and ranks != {1}


def _check_norm(analysis: Analysis, node: ir.Node) -> None:
    """Refuse a BatchNorm that no runtime could run."""
    if len(node.inputs) != 5 or not all(node.inputs) or not node.outputs:
        raise BadInput(f"{describe(node)} does not have five inputs and an output")
    if is_per_position(analysis, node):
        return
    shape = analysis.shape(required(node)) or ()
    channels = shape[1] if len(shape) > 1 and isinstance(shape[1], int) else None
    for name, value in zip(_PARAMETERS, filter(None, node.inputs[1:]), strict=True):
        if analysis.is_constant(value) and (found := analysis.shape(value)) is not None:
            if found != (channels or (found or (1,))[0] or 1,):
                expected = f"its input has {channels} on axis 1" if channels else "it must be a vector"
                raise BadInput(f"{describe(node)} has a {name} of the wrong length: {list(found)}, where {expected}")
            channels = found[0] if isinstance(found[0], int) else None


def read_norm(analysis: Analysis, node: ir.Node) -> Norm:
    if attribute(node, "training_mode"):
        raise Blocked("is in training mode, where it uses each batch's statistics", Cause.TRAINING)
    if any(output.name for output in node.outputs[1:]):
        raise Blocked("has the extra outputs of training mode", Cause.TRAINING)
    if is_per_position(analysis, node):
        raise Blocked("has statistics for each position (spatial=0), not for each channel")
    arrays = []
    for name, value in zip(_PARAMETERS, filter(None, node.inputs[1:]), strict=True):
        if (array := analysis.constant(value)) is None:
            if op(value.producer()) == "DequantizeLinear":
                raise Blocked(f"has a quantized {name}", Cause.QUANTIZED)
            cause = "is an input of the graph that callers can set" if value.is_graph_input() else "is not constant"
            raise Blocked(f"has a {name} that {cause}", Cause.VARIABLE)
        arrays.append(array)
    gamma, beta, mean, variance = parameters = np.array(arrays, np.float64)
    if not np.isfinite(parameters).all():
        raise Blocked("has NaN or infinite parameters", Cause.DAMAGED)
    epsilon = attribute(node, "epsilon", float(np.float32(1e-5)))
    if not (variance.size and variance.min() + epsilon > 0):
        raise Blocked("has a negative variance, or zero with no epsilon", Cause.DAMAGED)
    if len(shape := analysis.shape(required(node)) or ()) < 2:
        raise Blocked("has an input of unknown rank", Cause.DYNAMIC)
    return Norm.of(gamma, beta, mean, variance, epsilon, axis=1 - len(shape))


def write_norm(editor: Editor, node: ir.Node, norm: Norm, precision: Precision) -> None:
    for index, values in enumerate(norm.arrays(precision.dtype), start=1):
        editor.set_array(node, index, values, precision)


def _spelled_out(analysis: Analysis, node: ir.Node | None) -> list[ir.Node]:
    """The nodes of the BatchNorm that ends here, if any: perhaps a Sub, then a scale and a shift along one axis."""
    if (
        node is None
        or op(node) not in ("Add", "Sub")
        or not any(has(x.producer(), Tag.SCALE) for x in node.inputs if x)
    ):
        return []
    parts: list[ir.Node] = []
    sizes = None
    while node is not None and len(parts) < _LONGEST and not (parts and op(node) == "Add"):
        if not (found := read_arithmetic(analysis, node)) or (sizes or found.transform.sizes) != found.transform.sizes:
            break
        parts.insert(0, node)
        source, sizes = required(node, found.operand), found.transform.sizes
        node = source.producer() if sizes and sole_reader(source) else None
    return parts if len(parts) > 1 and not _is_normalized(analysis, source) else []


def is_part_of_batchnorm(analysis: Analysis, node: ir.Node) -> bool:
    """Whether a node is the operator itself, or a step of one that is spelled out."""
    if op(node) == BATCHNORM:
        return True
    end: ir.Node | None = node
    for _ in range(_LONGEST):
        if node in _spelled_out(analysis, end):
            return True
        end = sole_reader(end.outputs[0]) if end is not None and has(end, Tag.ARITHMETIC) else None
    return False


def _is_normalized(analysis: Analysis, value: ir.Value) -> bool:
    """Whether a tensor comes from a LayerNorm or the like, so that a scale and shift after it are that one's own."""
    while (node := value.producer()) is not None and has(node, Tag.LAYOUT):
        value = required(node)
    if node is None or not has(node, Tag.SCALE):
        return node is not None and node.op_type.endswith("Normalization")
    shapes = {analysis.shape(x) for x in node.inputs if x and not analysis.is_constant(x)}
    return len(shapes) > 1 or (op(node) == "Div" and not analysis.is_constant(node.inputs[1]))
