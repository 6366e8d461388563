"""The tensors just before a model's last Softmax, ArgMax and the like, which can hide a fault from its outputs."""

from collections.abc import Mapping

import onnx_ir as ir

from bnfold.algebra.dims import Shape, Symbolic
from bnfold.check.traits import JUMPS, RANDOM, Traits
from bnfold.graph.nodes import BATCHNORM, op, operand, required
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.view import PRECISION_OF

_CURVES = frozenset({"Clip", "Exp", "HardSigmoid", "Log", "LogSoftmax", "Sigmoid", "Softmax", "Sqrt", "Tanh"})
_SELECTORS = frozenset({"Compress", "Gather", "GatherElements", "GatherND"})  # these may select nothing
_MOVERS = tagged(Tag.RESHAPE) | {"Identity"}


def pair_heads(
    original: ir.Graph, other: ir.Graph, traits: Mapping[str, Traits], other_traits: Mapping[str, Traits]
) -> dict[str, str]:
    """For each such tensor, its name in the other model. They are found by walking back from the outputs in step.

    The parts of a concatenated output count too, since large ones would hide a fault in small ones.
    """
    found = {}
    waiting = list(zip(dict.fromkeys(original.outputs), dict.fromkeys(other.outputs), strict=True))
    last, seen = {_maker(value) for value in original.outputs}, set()
    while waiting:
        node, twin = map(_maker, waiting.pop())
        if node is None or twin is None or node in seen or op(node) == BATCHNORM or has(node, Tag.LAYER):
            continue
        seen.add(node)
        if node.op_type != twin.op_type or len(node.inputs) != len(twin.inputs):
            continue
        pairs = [(a, b) for a, b in zip(node.inputs, twin.inputs, strict=True) if a and b and b.producer() is not None]
        if op(node) in ("Add", "Mul", "Sum") and len({op(a.producer()) for a, _ in pairs}) < len(pairs):
            pairs = [(a, b) for a, b in pairs if a.name == b.name]  # the operands may have changed places
        waiting += pairs
        for a, b in pairs if _is_head(node, traits) or (op(node) == "Concat" and node in last) else ():
            own, others = traits[str(a.name)], other_traits[str(b.name)]
            is_float = a.producer() is not None and own.is_data and own.dtype == others.dtype in PRECISION_OF
            # ArgMax(Softmax(x)) equals ArgMax(x), though their inputs differ.
            is_alike = (op(_maker(a)) in _CURVES) == (op(_maker(b)) in _CURVES)
            if is_float and is_alike and _may_match(own.shape, others.shape):
                found[str(a.name)] = str(b.name)
    return found


def _is_head(node: ir.Node, traits: Mapping[str, Traits]) -> bool:
    if op(node) in _SELECTORS:
        return traits[str(required(node, 1).name)].is_data
    if op(node) == "Cast":
        return traits[str(node.outputs[0].name)].dtype not in PRECISION_OF
    return op(node) in _CURVES | JUMPS | RANDOM


def _maker(value: ir.Value) -> ir.Node | None:
    """The node that computes a tensor's numbers, past those that only move them, which tools write in many ways."""
    while op(node := value.producer()) in _MOVERS and node is not None and (source := operand(node, 0)):
        value = source
    return node


def _may_match(a: Shape | None, b: Shape | None) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(x == y or Symbolic in (type(x), type(y)) for x, y in zip(a, b, strict=True))
