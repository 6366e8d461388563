"""A BatchNorm that is spelled out as a Mul and an Add, as Keras and FrozenBatchNorm export it."""

import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM, RESHAPES, op, required, sole_reader
from bnfold.graph.ops.maps import ARITHMETIC, read_arithmetic

_SCALES = frozenset({"Mul", "Div"})
_LAYOUT = RESHAPES | {"Transpose", "Cast", "CastLike", "Identity"}
_LONGEST = 4  # nodes, as in (x - mean) / deviation * gamma + beta


def batchnorm_ending_at(analysis: Analysis, node: ir.Node | None) -> list[ir.Node]:
    """Its nodes in order, or none: a scale and then a shift, both along one axis, perhaps after a Sub."""
    if node is None or op(node) not in ("Add", "Sub") or _SCALES.isdisjoint(op(x.producer()) for x in node.inputs if x):
        return []
    parts: list[ir.Node] = []
    sizes = None
    while node is not None and len(parts) < _LONGEST and not (parts and op(node) == "Add"):
        if not (found := read_arithmetic(analysis, node)) or (sizes or found.map.sizes) != found.map.sizes:
            break
        parts.insert(0, node)
        source, sizes = required(node, found.operand), found.map.sizes
        node = source.producer() if sizes and sole_reader(source) else None
    return parts if len(parts) > 1 and not _is_normalized(analysis, source) else []


def is_part_of_batchnorm(analysis: Analysis, node: ir.Node) -> bool:
    """Whether a node is the operator itself, or a step of one that is spelled out."""
    if op(node) == BATCHNORM:
        return True
    end: ir.Node | None = node
    for _ in range(_LONGEST):
        if node in batchnorm_ending_at(analysis, end):
            return True
        end = sole_reader(end.outputs[0]) if end is not None and op(end) in ARITHMETIC else None
    return False


def _is_normalized(analysis: Analysis, value: ir.Value) -> bool:
    """Whether a tensor comes from a normalization, of which a scale and shift after it are the weight and bias."""
    while (node := value.producer()) is not None and op(node) in _LAYOUT:
        value = required(node)
    if node is None or op(node) not in _SCALES:
        return node is not None and node.op_type.endswith("Normalization")
    shapes = {analysis.shape(x) for x in node.inputs if x and not analysis.is_constant(x)}
    return len(shapes) > 1 or (op(node) == "Div" and not analysis.is_constant(node.inputs[1]))
