"""A model's local functions."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir

from bnfold import limits
from bnfold.errors import BadInput, root_cause
from bnfold.graph.nodes import walk


def count_expanded(model: ir.Model) -> Counter[str]:
    """How many nodes of each type the model would have with every function inlined."""
    bodies = {key: list(walk(function.graph)) for key, function in model.functions.items()}
    callees = {key: {node.op_identifier() for node in body} & bodies.keys() for key, body in bodies.items()}
    counts: dict[ir.OperatorIdentifier, Counter[str]] = {}
    depths: dict[ir.OperatorIdentifier, int] = {}

    def count(nodes: list[ir.Node]) -> Counter[str]:
        total: Counter[str] = Counter()
        for node in nodes:
            total.update(counts.get(node.op_identifier(), [node.op_type]))
        return total

    try:
        for key in TopologicalSorter(callees).static_order():
            counts[key] = count(bodies[key])
            depths[key] = 1 + max((depths[callee] for callee in callees[key]), default=0)
    except CycleError:
        raise ValueError("its functions call each other in a cycle") from None
    if max(depths.values(), default=0) > limits.NESTING:
        raise ValueError(f"its functions are nested deeper than the limit of {limits.NESTING}")
    return count(list(walk(model.graph)))


def inline_functions(model: ir.Model) -> None:
    from onnx_ir.passes.common import InlinePass  # slow to import, and rarely needed

    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise BadInput(f"cannot inline the model's functions: {root_cause(error)}") from None
