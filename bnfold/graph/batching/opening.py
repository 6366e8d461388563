"""The walk over a graph that applies each operator's rule."""

from collections.abc import Mapping

import onnx_ir as ir

from bnfold.errors import BadInput
from bnfold.graph.batching import layout_rules  # noqa: F401 (importing registers them)
from bnfold.graph.batching.rules import RULES
from bnfold.graph.batching.tracker import Layout, Tracker, Unbatchable
from bnfold.graph.inference.evaluator import OLDEST_OPSET
from bnfold.graph.nodes import describe, op, operand, subgraphs, walk
from bnfold.graph.operators import Tag, has


def open_batch(model: ir.Model, axes: Mapping[ir.Value, int], size: int) -> dict[ir.Value, Layout]:
    """Edit a model without functions so that it takes any number of samples along these axes of its inputs.

    Returns the layout of each output that holds samples. The declared shapes are left to the caller.
    """
    tracker = Tracker(model, axes, size)
    if tracker.analysis.opset < OLDEST_OPSET:
        raise BadInput(f"cannot change the batch size in so old an opset: first fold with --opset {OLDEST_OPSET}")
    _follow(tracker, model.graph)
    for value in list(model.graph.outputs):
        if value not in tracker.layouts and (tracker.analysis.shape(value) or ())[:1] == (size,):
            _repeat_output(tracker, value)
    layouts = {value: tracker.layouts[value] for value in model.graph.outputs if value in tracker.layouts}
    for value, layout in layouts.items():
        if layout.outer != 1 or (layout.axis and layout.inner != 1):
            raise BadInput(
                f"cannot change the batch size: the samples would be interleaved in the output '{value.name}'"
            )
    return layouts


def _repeat_output(tracker: Tracker, value: ir.Value) -> None:
    """An output that has the batch's length but does not depend on the samples, such as `zeros_like(x)`."""
    if not value.is_graph_input():
        try:
            tracker.align(tracker.copied_to_output(value), 0, Layout(0))
        except Unbatchable as reason:
            raise BadInput(f"cannot change the batch size: an output {reason}") from None


def _follow(tracker: Tracker, graph: ir.Graph) -> None:
    for node in list(graph):
        try:
            layouts = _layouts_after(tracker, node)
        except Unbatchable as reason:
            raise BadInput(f"cannot change the batch size: {describe(node)} {reason}") from None
        tracker.layouts.update({value: layout for value, layout in zip(node.outputs, layouts, strict=False) if layout})


def _layouts_after(tracker: Tracker, node: ir.Node) -> list[Layout | None]:
    if has(node, Tag.RANDOM) or _drops_at_random(tracker, node):
        raise Unbatchable("draws random numbers, so a batch cannot give what its samples would give one at a time")
    if op(node) == "If" and not tracker.batched(node):
        return _branches(tracker, node)
    inner = [each for body in subgraphs(node) for each in walk(body)]
    if not any(map(tracker.batched, [node, *inner])):
        return []
    if node in tracker.analysis.invalid:
        raise Unbatchable(tracker.analysis.invalid[node])
    if op(node) == "If":
        raise Unbatchable("takes one branch for the whole batch, going by its values, so samples would mix")
    if op(node) not in RULES:
        raise Unbatchable("is not known to keep samples apart")
    layout = RULES[op(node)](tracker, node)
    return [*layout] if isinstance(layout, list) else [layout] * len(node.outputs)


def _drops_at_random(tracker: Tracker, node: ir.Node) -> bool:
    if op(node) != "Dropout" or (training := operand(node, 2)) is None:
        return False
    return (flag := tracker.analysis.constant(training)) is None or bool(flag.any())


def _branches(tracker: Tracker, node: ir.Node) -> list[Layout | None]:
    """An If whose condition is the same for all samples."""
    taken = tracker.analysis.branch_taken(node)
    found = []
    for body in subgraphs(node) if taken is None else [taken]:
        _follow(tracker, body)
        found.append([tracker.layouts.get(value) for value in body.outputs])
    if any(layouts != found[0] for layouts in found):
        raise Unbatchable("has its samples on other axes in one branch than in the other")
    return found[0]
