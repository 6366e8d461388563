"""How much of the file a constant takes up, which may be far less than it amounts to."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import op, reads

_TRIFLE = 1024  # bytes


def would_grow(analysis: Analysis, value: ir.Value) -> bool:
    """Whether the file grows if one reader gets a constant of its own in place of this one."""
    behind = _sources(analysis, value, lambda _: True)
    private = _sources(analysis, value, lambda each: len(reads(each)) == 1 and not each.is_graph_output())
    shared = sum(analysis.info(source).nbytes for source in set(behind).difference(private))
    return 2 * shared > analysis.info(value).nbytes or is_narrow(analysis, value)


def is_narrow(analysis: Analysis, value: ir.Value) -> bool:
    """Whether a constant is made from less data than it amounts to: in a narrower type, or from far fewer numbers."""
    if value.producer() is None:
        return False
    sizes = {source: analysis.info(source).nbytes for source in _sources(analysis, value, lambda _: True)}
    saved = analysis.info(value).nbytes - sum(sizes.values())
    bulk = max(sizes, key=sizes.__getitem__, default=value)
    return saved > (_TRIFLE if analysis.info(bulk).dtype == analysis.info(value).dtype else 0)


def _sources(analysis: Analysis, value: ir.Value, follows: Callable[[ir.Value], bool]) -> Iterator[ir.Value]:
    """The stored tensors behind a constant."""
    reached = [value]
    for each in filter(follows, reached):
        if (node := each.producer()) is None or op(node) == "Constant":
            yield each
        else:
            reached += {x: None for x in node.inputs if x and analysis.is_constant(x) and x not in reached}
