"""Which inner tensors are worth comparing, and how closely."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import onnx_ir as ir

from bnfold.algebra.precision import PRECISIONS
from bnfold.graph.facts import Facts
from bnfold.graph.layers import LAYERS
from bnfold.graph.nodes import BATCHNORM, op, subgraphs, walk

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
_TOLERANCES = {ir.DataType.from_numpy(dtype): precision.tolerance for dtype, precision in PRECISIONS.items()}
DEFAULT_TOLERANCE = _TOLERANCES[ir.DataType.FLOAT]


class Probe(NamedTuple):
    """A tensor of the original, and the tensor of the other model that should equal it."""

    name: str
    other: str
    role: Literal["output", "head", "boundary", "noise"]


def _is_jump(node: ir.Node, facts: Facts) -> bool:
    is_truncation = op(node) == "Cast" and not facts.info(node.outputs[0]).dtype.is_floating_point()
    return op(node) in _JUMPS or is_truncation


def _float_inputs(node: ir.Node, facts: Facts) -> Iterator[ir.Value]:
    computed = (value for value in node.inputs if value and value.producer() is not None)
    return (value for value in computed if not facts.is_constant(value) and facts.info(value).dtype in _TOLERANCES)


def final_heads(graph: ir.Graph, other: ir.Graph, facts: Facts) -> list[Probe]:
    """What goes into Softmax and its like after the last layers, found by walking back from both outputs in step."""
    found: dict[Probe, None] = {}
    outputs = {value.name: value for value in other.outputs}
    waiting = [(value, outputs[value.name]) for value in graph.outputs]
    seen = set()
    while waiting:
        node, twin = (_past_identity(value).producer() for value in waiting.pop())
        if node is None or twin is None or node in seen or op(node) in (*LAYERS, BATCHNORM):
            continue
        seen.add(node)
        if node.op_type != twin.op_type or len(node.inputs) != len(twin.inputs):
            continue
        pairs = [(a, b) for a, b in zip(node.inputs, twin.inputs, strict=True) if a and b and b.producer() is not None]
        kinds = {op(a.producer()) for a, _ in pairs}
        if op(node) in ("Add", "Mul", "Sum") and len(kinds) < len(pairs):  # the operands may have changed places
            pairs = [(a, b) for a, b in pairs if a.name == b.name]
        waiting += pairs
        if op(node) in _CURVES or _is_jump(node, facts):
            for a, b in pairs:
                # ArgMax(Softmax(x)) equals ArgMax(x), though their inputs differ.
                curves = {op(_past_identity(value).producer()) in _CURVES for value in (a, b)}
                if a in _float_inputs(node, facts) and len(curves) == 1:
                    found[Probe(a.name or "", b.name or "", "head")] = None
    return list(found)


def _past_identity(value: ir.Value) -> ir.Value:
    while op(node := value.producer()) == "Identity" and node is not None and node.inputs and node.inputs[0]:
        value = node.inputs[0]
    return value


def unsteady(graph: ir.Graph, facts: Facts) -> Iterator[Probe]:
    """Tensors past which equal models can part: what goes into a jump, and random numbers."""
    for node in graph:
        if node.outputs and _is_jump(node, facts):
            yield from (Probe(value.name or "", value.name or "", "head") for value in _float_inputs(node, facts))
        elif op(node) in _RANDOM and (name := node.outputs[0].name):
            yield Probe(name, name, "noise")


def tolerances(graph: ir.Graph, facts: Facts) -> dict[str, float]:
    """For each tensor, in order, the tolerance of the coarsest type that it was computed through."""
    found = {value.name or "": 0.0 for value in graph.outputs if value.producer() is None}
    for node in graph:
        inputs = [v for n in (node, *(n for inner in subgraphs(node) for n in walk(inner))) for v in n.inputs if v]
        variables = [value for value in inputs if not facts.is_constant(value)]
        own = (_TOLERANCES.get(facts.info(value).dtype, 0.0) for value in (*variables, *node.outputs))
        tolerance = max([*own, *(found.get(value.name or "", 0.0) for value in variables)], default=0.0)
        found.update((value.name, tolerance) for value in node.outputs if value.name)
    return {name: tolerance or DEFAULT_TOLERANCE for name, tolerance in found.items()}
