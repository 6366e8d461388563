"""Which inner tensors are worth comparing, and how closely."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.dims import Open, Shape
from bnfold.graph.analysis import Analysis
from bnfold.graph.constants import RESHAPES
from bnfold.graph.network import PRECISION_OF, UNITS
from bnfold.graph.nodes import attributes_of, op, operand, subgraphs, walk

# These jump, so that a rounding error in their input can change their output altogether.
_JUMPS = frozenset(
    """ArgMax ArgMin Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual
    NonMaxSuppression NonZero QuantizeLinear Round Sign TopK""".split()
)
# These flatten out, which hides a fault, or are steep, which makes rounding look like one.
_CURVES = frozenset({"Clip", "Exp", "HardSigmoid", "Log", "LogSoftmax", "Sigmoid", "Softmax", "Sqrt", "Tanh"})
_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_SELECTORS = frozenset({"Compress", "Gather", "GatherElements", "GatherND"})  # these may select nothing
_MOVERS = RESHAPES | {"Identity"}
_TOLERANCES = {dtype: precision.tolerance for dtype, precision in PRECISION_OF.items()}
DEFAULT_TOLERANCE = _TOLERANCES[ir.DataType.FLOAT]


class Probe(NamedTuple):
    """A tensor of the original, and the tensor of the other model that should equal it."""

    name: str
    other: str
    role: Literal["output", "head", "boundary", "noise"]


class Side(NamedTuple):
    graph: ir.Graph
    analysis: Analysis


def _is_random(node: ir.Node, analysis: Analysis) -> bool:
    return op(node) in _RANDOM or (op(node) == "Dropout" and bool(np.any(analysis.constant(operand(node, 2)))))


def _is_jump(node: ir.Node, analysis: Analysis) -> bool:
    if op(node) == "Cast":
        return not analysis.info(node.outputs[0]).dtype.is_floating_point()
    return op(node) in _JUMPS or _is_random(node, analysis)


def _is_head(node: ir.Node, analysis: Analysis) -> bool:
    selects = op(node) in _SELECTORS and not analysis.is_constant(operand(node, 1))
    return selects or op(node) in _CURVES or _is_jump(node, analysis)


def _is_float(value: ir.Value, analysis: Analysis) -> bool:
    return (
        value.producer() is not None and not analysis.is_constant(value) and analysis.info(value).dtype in _TOLERANCES
    )


def final_heads(original: Side, other: Side) -> list[Probe]:
    """What goes into Softmax and its like after the last layers, found by walking back from both outputs in step.

    The parts of an output that is concatenated count too, since large ones would hide a fault in small ones.
    """
    found: dict[Probe, None] = {}
    analysis, outputs = original.analysis, {value.name: value for value in other.graph.outputs}
    waiting = [(value, outputs[value.name]) for value in original.graph.outputs]
    last, seen = {_maker(value) for value in original.graph.outputs}, set()
    while waiting:
        node, twin = map(_maker, waiting.pop())
        if node is None or twin is None or node in seen or op(node) in UNITS:
            continue
        seen.add(node)
        if node.op_type != twin.op_type or len(node.inputs) != len(twin.inputs):
            continue
        pairs = [(a, b) for a, b in zip(node.inputs, twin.inputs, strict=True) if a and b and b.producer() is not None]
        if op(node) in ("Add", "Mul", "Sum") and len({op(a.producer()) for a, _ in pairs}) < len(pairs):
            pairs = [(a, b) for a, b in pairs if a.name == b.name]  # the operands may have changed places
        waiting += pairs
        for a, b in pairs if _is_head(node, analysis) or (op(node) == "Concat" and node in last) else ():
            # ArgMax(Softmax(x)) equals ArgMax(x), though their inputs differ.
            is_alike = (op(_maker(a)) in _CURVES) == (op(_maker(b)) in _CURVES)
            if is_alike and _is_float(a, analysis) and _may_match(analysis.shape(a), other.analysis.shape(b)):
                found[Probe(a.name or "", b.name or "", "head")] = None
    return list(found)


def _maker(value: ir.Value) -> ir.Node | None:
    """The node that computes a tensor's numbers, past those that only move them, which tools write in many ways."""
    while op(node := value.producer()) in _MOVERS and node is not None and (source := operand(node, 0)):
        value = source
    return node


def _may_match(a: Shape | None, b: Shape | None) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(x == y or Open in (type(x), type(y)) for x, y in zip(a, b, strict=True))


def unsteady(original: Side, other: ir.Graph) -> Iterator[Probe]:
    """Tensors past which equal models can part: what goes into a jump, and random numbers that both draw alike."""
    graph, analysis = original
    twins = {node.outputs[0].name: node for node in other if node.outputs}
    for node in graph:
        if node.outputs and _is_jump(node, analysis):
            yield from (Probe(v.name, v.name, "head") for v in node.inputs if v and v.name and _is_float(v, analysis))
            name = node.outputs[0].name
            if name and name in twins and _is_random(node, analysis) and _settings(twins[name]) == _settings(node):
                yield Probe(name, name, "noise")


def _settings(node: ir.Node) -> object:
    return node.op_type, attributes_of(node)


def tolerances(graph: ir.Graph, analysis: Analysis) -> dict[str, float]:
    """For each tensor, in order, the tolerance of the coarsest type that it was computed through."""
    found = {value.name or "": 0.0 for value in graph.outputs if value.producer() is None}
    for node in graph:
        inputs = [v for n in (node, *(n for inner in subgraphs(node) for n in walk(inner))) for v in n.inputs if v]
        variables = [value for value in inputs if not analysis.is_constant(value)]
        own = (_TOLERANCES.get(analysis.info(value).dtype, 0.0) for value in (*variables, *node.outputs))
        tolerance = max([*own, *(found.get(value.name or "", 0.0) for value in variables)], default=0.0)
        found.update((value.name, tolerance) for value in node.outputs if value.name)
    return {name: tolerance or DEFAULT_TOLERANCE for name, tolerance in found.items()}
