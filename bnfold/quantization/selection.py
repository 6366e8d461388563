"""Which operations run in int8: those for which the time saved outweighs the conversions and the noise."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from bnfold.algebra.graphs import Choice
from bnfold.algebra.statistics import Statistics
from bnfold.graph.nodes import op, readers
from bnfold.quantization import costs
from bnfold.quantization.operations import Kind, Operation

_FLOAT = "float"  # stands for every node without an int8 kernel, and for the model's inputs and outputs
_NEVER = 1e18  # nanoseconds


def select(
    operations: Sequence[Operation],
    statistics: Mapping[ir.Value, Statistics],
    noise: Mapping[ir.Value | Operation, float],
    price: float,
    bonus: float = 0,
) -> list[Operation]:
    """The choice with the least `time + price * noise - bonus * weights`, counting the weights that are in int8."""
    choice = Choice()
    choice.if_any([_FLOAT], _NEVER)
    needing: dict[ir.Value, list[Operation]] = defaultdict(list)
    makers = {value: each for each in operations for value in each.outputs}
    owners = {node: each for each in operations for node in each.nodes}
    for each in operations:
        time = costs.time_of(each, statistics)
        choice.if_any([each], time.in_int8 + price * noise.get(each, 0))
        weights = each.layer.cost if each.layer and each.kind is Kind.LAYER else 0
        choice.unless_all([each], time.in_float + bonus * weights)
        for value in each.quantized:
            needing[value].append(each)

    for value, in_int8 in needing.items():
        maker = makers.get(value)
        following = [owners.get(node) for node in readers(value)] + [None] * value.is_graph_output()
        neighbors = [each or _FLOAT for each in (maker, *following)]
        size = costs.elements(statistics[value])
        choice.if_mixed(in_int8, neighbors, costs.CONVERSION_NODE + costs.CONVERSION * size)
        convolutions = [each for each in (maker, *following) if each and each.layer and each.layer.window.axes]
        choice.if_mixed(in_int8, convolutions, costs.RELAYOUT * size)
        # In float these cannot work on scaled channels, so a Mul has to scale them or undo that.
        rescaled = [each for each in neighbors if not isinstance(each, Operation) or each.kind is Kind.SWISH]
        choice.if_mixed(in_int8, rescaled, costs.RESCALING * size)
        hardswish = [each for each in following if each and op(each.node) == "HardSwish"]
        choice.if_mixed([maker] if maker else [], hardswish, costs.UNFUSING * size)
        if maker and maker.kind is Kind.MOVE:  # in int8 it only moves integers, which adds no noise
            choice.if_mixed(in_int8, [maker], price * noise[value])
        else:
            choice.if_any(in_int8, price * noise[value])
        # onnxruntime has a fast int8 MaxPool only for the layout that an int8 Conv gives it.
        pools = [each for each in following if each and op(each.node) == "MaxPool"]
        choice.if_mixed(pools, [maker or _FLOAT], _NEVER)
    chosen = choice.best()
    return [each for each in operations if each in chosen]
