"""How much of the file a constant takes up, which may be far less than it amounts to."""

import math
from collections.abc import Callable, Iterator

import onnx_ir as ir

from bnfold.algebra.dims import fixed
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import op, reads

_TRIFLE = 1024  # bytes


def full_bytes(analysis: Analysis, value: ir.Value) -> float:
    """What a tensor would take up if it were stored as it is."""
    dtype, shape = analysis.info(value)
    return math.prod(fixed(shape) or ()) * dtype.itemsize if dtype and dtype != ir.DataType.STRING else 0


def would_grow(analysis: Analysis, value: ir.Value) -> bool:
    """Whether the file grows if one reader gets a constant of its own in place of this one."""
    behind = _sources(analysis, value, lambda _: True)
    private = _sources(analysis, value, lambda each: len(reads(each)) == 1 and not each.is_graph_output())
    shared = sum(full_bytes(analysis, source) for source in set(behind).difference(private))
    return 2 * shared > full_bytes(analysis, value) or is_narrow(analysis, value)


def is_narrow(analysis: Analysis, value: ir.Value) -> bool:
    """Whether a constant is made from less data than it amounts to: in a narrower type, or from far fewer numbers."""
    if value.producer() is None:
        return False
    sizes = {source: full_bytes(analysis, source) for source in _sources(analysis, value, lambda _: True)}
    saved = full_bytes(analysis, value) - sum(sizes.values())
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
