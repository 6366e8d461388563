"""Corrections to onnx's shape inference, where it loses symbolic dimensions or disagrees with onnxruntime.

Rewrites store sizes in the graph, so one that is in doubt must count as dynamic.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, Shape, Symbolic, fixed, may_be_negative, product, ratio, unknown
from bnfold.graph.nodes import attribute, operand
from bnfold.graph.ops.settings import crops, cuts, scales_index

_MOST_AXES = 64


class Question(NamedTuple):
    """What is known of a node whose output shape is asked for."""

    node: ir.Node
    shapes: list[Shape | None]  # of the inputs
    data: list[Array | None]  # the contents of the inputs, where they are known
    inferred: Shape | None  # by onnx, for the outputs

    @property
    def shape(self) -> Shape | None:
        return self.shapes[0]


def _changed(shape: Shape, sizes: dict[int, Dim]) -> Shape:
    dims = list(shape)
    for axis, size in sizes.items():
        dims[axis] = size
    return tuple(dims)


def _made_dynamic(shape: Shape, axes: Iterable[int]) -> Shape:
    return _changed(shape, {axis: unknown() for axis in axes})


def _as_sizes(numbers: Array) -> Shape:
    """A shape input as dimensions. The operator fails on negative sizes, so they count as non-negative afterward."""
    dims = numbers.ravel().tolist()
    return tuple(unknown() if isinstance(dim, Symbolic) and may_be_negative(dim) else dim for dim in dims)


def _reshape(q: Question) -> Shape | None:
    if q.data[1] is None or q.data[1].ndim != 1:
        length = fixed(q.shapes[1]) if len(q.shapes) > 1 else None
        tells_rank = q.inferred is None and length and length[0] <= _MOST_AXES
        return tuple(unknown() for _ in range(length[0])) if length and tells_rank else q.inferred
    dims: list[Dim] = q.data[1].tolist()
    for axis, dim in enumerate(dims):
        if dim == 0 and not attribute(q.node, "allowzero"):
            dims[axis] = unknown() if q.shape is None else q.shape[axis]
    # An entry from a graph input or a subtraction may be -1 at run time, so it is treated like -1.
    inferred = [axis for axis, dim in enumerate(dims) if may_be_negative(dim)]
    if q.shape is None or len(inferred) != 1:
        return _made_dynamic(tuple(dims), inferred)
    rest = ratio(product(q.shape), product(dim for dim in dims if not may_be_negative(dim)))
    return _changed(tuple(dims), {inferred[0]: rest or unknown()})


def _flatten(q: Question) -> Shape:
    axis = attribute(q.node, "axis", 1)
    return (unknown(), unknown()) if q.shape is None else (product(q.shape[:axis]), product(q.shape[axis:]))


def _filled(q: Question) -> Shape | None:
    return q.inferred if q.data[0] is None else _as_sizes(q.data[0])


def _broadcast(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    pairs = zip(*((1,) * (rank - len(dims)) + dims for dims in (first, second)), strict=True)
    return tuple(b if a in (1, b) else a if b == 1 or isinstance(a, int) else unknown() for a, b in pairs)


def _expand(q: Question) -> Shape | None:
    if q.shape is None or q.data[1] is None or q.data[1].dtype != object:
        return q.inferred
    return _broadcast(q.shape, _as_sizes(q.data[1]))


def _prelu(q: Question) -> Shape | None:
    """onnx keeps the input's shape, while onnxruntime lets the slope enlarge it."""
    slope = q.shapes[1]
    return None if q.shape is None or slope is None else _broadcast(slope, q.shape)


def _resize(q: Question) -> Shape | None:
    node, shape = q.node, q.shape or (q.inferred and _made_dynamic(q.inferred, range(len(q.inferred))))
    if shape is None:
        return None
    axes, sizes = attribute(node, "axes") or range(len(shape)), q.data[3]
    scales = attribute(node, "scales", q.data[scales_index(node)])
    if sizes is not None and sizes.size and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
        return _changed(shape, dict(zip(axes, _as_sizes(sizes), strict=True)))
    if scales is None or not np.size(scales) or crops(node):
        return _made_dynamic(shape, axes)
    pairs = zip(axes, np.ravel(scales).tolist(), strict=True)
    return _changed(shape, {axis: _scaled(shape[axis], scale) for axis, scale in pairs})


def _scaled(dim: Dim, scale: float) -> Dim:
    """onnxruntime multiplies in float32 and onnx in float64, so that 10 times 1.3 is 13 to one and 12 to the other."""
    if not 0 < scale < 2**24:
        return unknown()
    if isinstance(dim, Symbolic):
        return dim * int(scale) if scale.is_integer() else unknown()
    return size if (size := int(dim * scale)) == int(np.float32(dim) * np.float32(scale)) else unknown()


def _slice(q: Question) -> Shape | None:
    bounds, is_missing = q.data[1:5], [operand(q.node, i) is not None and q.data[i] is None for i in range(1, 5)]
    if q.shape is None or is_missing[2] or (bounds[2] is not None and bounds[2].dtype == object):
        return q.inferred and _made_dynamic(q.inferred, range(len(q.inferred)))
    if any(is_missing):
        return _made_dynamic(q.shape, range(len(q.shape)) if bounds[2] is None else bounds[2].ravel().tolist())
    return _changed(q.shape, {axis: cut.length(q.shape[axis]) for axis, cut in cuts(q.node, bounds).items()})


def _transpose(q: Question) -> Shape | None:
    order = attribute(q.node, "perm")
    if order is not None and sorted(order) != list(range(len(order if q.shape is None else q.shape))):
        raise ValueError("perm does not name each axis once")
    return q.inferred


def _squeeze(q: Question) -> Shape | None:
    """An empty list of axes means none to onnx, and all to onnxruntime."""
    axes = attribute(q.node, "axes", q.data[1])
    return None if axes is not None and not np.size(axes) else q.inferred


def _conv_transpose(q: Question) -> Shape | None:
    """onnx loses the axes of a small `output_shape`, and adds `output_padding` even to a size that SAME has fixed."""
    if q.shape is None or q.inferred is None:
        return q.inferred
    if sizes := attribute(q.node, "output_shape"):
        return (*q.inferred[:2], *sizes[2 - len(q.shape) :])
    is_in_doubt = "SAME" in attribute(q.node, "auto_pad", "") and any(attribute(q.node, "output_padding", ()))
    return _made_dynamic(q.inferred, range(2, len(q.inferred))) if is_in_doubt else q.inferred


def _einsum(q: Question) -> Shape | None:
    """onnx takes each letter's first size, though that may be a 1 that is broadcast."""
    terms = attribute(q.node, "equation").replace(" ", "").partition("->")[0].split(",")
    sizes: set[tuple[str, Dim]] = set()
    for term, shape in zip(terms, q.shapes, strict=True):
        front, _, back = term.partition("...")
        sizes.update(zip(front, shape or (), strict=False), zip(back[::-1], (shape or ())[::-1], strict=False))
    if q.inferred is None or len(dict(sizes)) == len(sizes):
        return q.inferred
    return tuple(dim if isinstance(dim, int) and dim > 1 else unknown() for dim in q.inferred)


def _pool(q: Question) -> Shape | None:
    """onnx counts a last window that starts in the padding, and runtimes each pad a dilated window in their own way."""
    if not q.inferred:
        return q.inferred
    node, axes = q.node, range(2, len(q.inferred))
    rounds_up, is_dilated = attribute(node, "ceil_mode"), max(attribute(node, "dilations") or [1]) > 1
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return _made_dynamic(q.inferred, axes if rounds_up or is_dilated else ())
    if not rounds_up:
        return q.inferred
    strides, pads = attribute(node, "strides") or [1] * len(axes), attribute(node, "pads") or [0] * len(axes)
    inside = map(_last_starts_inside, (q.shape or ())[2:], q.inferred[2:], strides, pads)
    return _made_dynamic(q.inferred, (axis for axis, is_inside in zip(axes, inside, strict=False) if not is_inside))


def _last_starts_inside(size: Dim, windows: Dim, stride: int, padding: int) -> bool:
    return isinstance(size, int) and isinstance(windows, int) and (windows - 1) * stride < padding + size


CORRECTIONS: dict[str, Callable[[Question], Shape | None]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "ConstantOfShape": _filled,
    "Expand": _expand,
    "PRelu": _prelu,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Transpose": _transpose,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
}
