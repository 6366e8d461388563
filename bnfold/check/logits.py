"""The logits of two models: the inputs of a last Softmax, ArgMax and the like, which can hide a fault from outputs."""

from collections.abc import Mapping

import onnx_ir as ir

from bnfold.algebra.dims import Shape, Symbolic
from bnfold.check.properties import TensorProperties
from bnfold.graph.nodes import BATCHNORM, op, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import PRECISION_OF


def pair_logits(
    original: ir.Graph,
    other: ir.Graph,
    properties: Mapping[str, TensorProperties],
    other_properties: Mapping[str, TensorProperties],
) -> dict[str, str]:
    """For each of the original's logits, its name in the other model, found by walking back from both models' outputs.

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
        if (has(node, Tag.COMMUTATIVE) or op(node) == "Sum") and len({op(a.producer()) for a, _ in pairs}) < len(pairs):
            pairs = [(a, b) for a, b in pairs if a.name == b.name]  # the operands may have changed places
        waiting += pairs
        if not _hides_faults(node, properties) and not (op(node) == "Concat" and node in last):
            continue
        for a, b in pairs:
            own, others = properties[str(a.name)], other_properties[str(b.name)]
            is_float = a.producer() is not None and own.is_data and own.dtype == others.dtype in PRECISION_OF
            # ArgMax(Softmax(x)) equals ArgMax(x), though their inputs differ.
            is_alike = has(_maker(a), Tag.COMPRESSES) == has(_maker(b), Tag.COMPRESSES)
            if is_float and is_alike and _may_match(own.shape, others.shape):
                found[str(a.name)] = str(b.name)
    return found


def _hides_faults(node: ir.Node, properties: Mapping[str, TensorProperties]) -> bool:
    if has(node, Tag.GATHERS):  # which may select nothing
        return properties[str(required(node, 1).name)].is_data
    if op(node) == "Cast":
        return properties[str(node.outputs[0].name)].dtype not in PRECISION_OF
    return has(node, Tag.COMPRESSES, Tag.DISCONTINUOUS, Tag.RANDOM)


def _maker(value: ir.Value) -> ir.Node | None:
    """The node that computes a tensor's numbers. Reshapes are skipped, as exporters write them in many ways."""
    node = value.producer()
    while node is not None and (has(node, Tag.RESHAPE) or op(node) == "Identity"):
        node = required(node).producer()
    return node


def _may_match(a: Shape | None, b: Shape | None) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(x == y or Symbolic in (type(x), type(y)) for x, y in zip(a, b, strict=True))
