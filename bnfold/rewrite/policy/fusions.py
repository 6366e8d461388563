"""Constants that could be folded, but belong to patterns that runtimes fuse. Folding them would slow a model."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import op, readers
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.ops.low_precision import quantizer_of
from bnfold.graph.view import ModelView

_LONGEST_GATE = 12
_GATE_FACTORS = (1 / 2, 1 / 6)  # the last step of GELU and of HardSwish


def fused_constants(model: ModelView) -> Iterator[tuple[ir.Node, str]]:
    """The nodes whose constants must stay exactly as they are, with the reason."""
    analysis = model.analysis
    for node in filter(model.is_editable, model.origins.present(tagged(Tag.GATE, Tag.SCALE))):
        if has(node, Tag.GATE):
            parts = (part for part in _gate_around(analysis, node) if part is not node)
            yield from ((part, "is part of an activation function that runtimes fuse") for part in parts)
        elif _factor(analysis, node) is not None and _is_by_attention(analysis, node):
            yield node, "is the scale of an attention that runtimes fuse"


def is_parameter(analysis: Analysis, node: ir.Node) -> bool:
    """Whether a node is a MatMul's bias, or a LayerNorm's weight or bias. It may absorb transforms, but stays."""
    source = _source(analysis, node)
    if op(node) == "Add" and source is not None and op(source) == "MatMul":
        return len(analysis.shape(source.outputs[0]) or ()) != 2
    if op(node) == "Add" and source is not None and op(source) == "Mul":
        node, source = source, _source(analysis, source)
    if op(source) == "Cast" and source is not None:
        source = _source(analysis, source)
    if op(node) != "Mul" or source is None or not has(source, Tag.SCALE):
        return False
    divisors = [value.producer() for value in _variables(analysis, source)]
    divisors += [_source(analysis, n) for n in divisors if n is not None and op(n) in ("Reciprocal", "Div")]
    return any(op(divisor) == "Sqrt" for divisor in divisors)


def _gate_around(analysis: Analysis, gate: ir.Node) -> list[ir.Node]:
    """The nodes of `x * f(x)`, where f is elementwise and holds `gate`."""
    inputs = _variables(analysis, gate)
    for value in inputs:
        if (node := value.producer()) is not None and has(node, Tag.ELEMENTWISE) and len(inputs) < _LONGEST_GATE:
            inputs += [v for v in _variables(analysis, node) if v not in inputs]
    path = [gate]
    while len(path) < _LONGEST_GATE and (node := _only_reader(path[-1])) is not None and has(node, Tag.ARITHMETIC):
        path.append(node)
        if op(node) != "Mul" or len(others := set(_variables(analysis, node)) - {path[-2].outputs[0]}) != 1:
            continue
        (x,) = others
        if x not in inputs and (half := x.producer()) is not None and _is_gate_factor(analysis, half):
            x, path = _variables(analysis, half)[0], [half, *path]
        if x not in inputs:
            break
        before = [n for v in inputs if (n := v.producer()) is not None and _depends_on(analysis, n, x, inputs)]
        last = _only_reader(node)
        return before + path + ([last] if last is not None and _is_gate_factor(analysis, last) else [])
    return []


def _depends_on(analysis: Analysis, node: ir.Node, x: ir.Value, among: list[ir.Value]) -> bool:
    reached = _variables(analysis, node)
    for value in reached:
        if value in among and (producer := value.producer()) is not None:
            reached += [v for v in _variables(analysis, producer) if v not in reached]
    return x in reached


def _is_by_attention(analysis: Analysis, node: ir.Node) -> bool:
    following = _only_reader(node)
    while op(following) == "Transpose" and following is not None:
        following = _only_reader(following)
    neighbors = (n for n in (following, _source(analysis, node)) if n is not None)
    return any(op(n) == "MatMul" and len(_variables(analysis, n)) == 2 and not quantizer_of(n) for n in neighbors)


def _is_gate_factor(analysis: Analysis, node: ir.Node) -> bool:
    factor = _factor(analysis, node)
    return factor is not None and any(math.isclose(factor, known, rel_tol=1e-3) for known in _GATE_FACTORS)


def _factor(analysis: Analysis, node: ir.Node) -> float | None:
    """The one number by which a Mul or Div multiplies."""
    for value in node.inputs if has(node, Tag.SCALE) else ():
        if value and set(analysis.shape(value) or ()) <= {1} and (constant := analysis.constant(value)) is not None:
            return float(constant.item() ** (1 if op(node) == "Mul" else -1)) if constant.item() else None
    return None


def _variables(analysis: Analysis, node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and not analysis.is_constant(value)]


def _source(analysis: Analysis, node: ir.Node) -> ir.Node | None:
    """The producer of a node's only input that is not constant."""
    variables = _variables(analysis, node)
    return variables[0].producer() if len(variables) == 1 else None


def _only_reader(node: ir.Node) -> ir.Node | None:
    following = readers(node.outputs[0])
    return following[0] if len(following) == 1 else None
