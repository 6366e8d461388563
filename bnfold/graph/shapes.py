"""What is known of a tensor's type and shape."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from bnfold.algebra.dims import Dim, Shape, Symbolic, fixed, unknown


class Info(NamedTuple):
    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: Shape | None = None

    @property
    def nbytes(self) -> float:
        """What such a tensor takes up when it is stored as it is. Text, whose size is not known, counts as nothing."""
        is_sized = self.dtype and self.dtype != ir.DataType.STRING
        return math.prod(fixed(self.shape) or ()) * self.dtype.itemsize if is_sized else 0


def declared(value: ir.Value) -> Info:
    """The declared type and shape. Each dynamic dimension gets a new symbol, as equal dim_params may be unequal."""
    if not isinstance(value.type, ir.TensorType):
        return Info()
    dims = None if value.shape is None else [d if isinstance(d, int) and d > 0 else unknown() for d in value.shape]
    return Info(value.type.dtype, None if dims is None else tuple(dims))


def rank_only(info: Info) -> Info:
    """The sizes in a file's `value_info` go stale when an input is made dynamic."""
    return Info(info.dtype, info.shape and tuple(unknown() for _ in info.shape))


def with_symbols_of(old: Info, new: Info) -> Info:
    """Edits never change a dynamic dimension, so it keeps the symbol by which other tensors know it."""
    if old.shape is None or new.shape is None or len(old.shape) != len(new.shape):
        return new
    pairs = zip(old.shape, new.shape, strict=True)
    return Info(
        new.dtype,
        tuple(
            a if isinstance(a, Symbolic) and isinstance(b, Symbolic) and a.factor == b.factor else b for a, b in pairs
        ),
    )


def common(infos: list[Info]) -> Info:
    """The type and dimensions that several tensors have in common, such as the results of an If's branches."""
    shapes = [info.shape for info in infos if info.shape is not None]
    if not infos or len(shapes) < len(infos) or len(set(map(len, shapes))) > 1:
        return Info(infos[0].dtype) if infos else Info()
    return Info(infos[0].dtype, tuple(d[0] if len(set(d)) == 1 else unknown() for d in zip(*shapes, strict=True)))


def meet(shape: Shape, demand: Sequence[Dim | None]) -> Shape:
    """`shape`, with its dynamic dimensions replaced by the static ones of `demand`."""
    if len(shape) != len(demand):
        return shape
    return tuple(b if isinstance(a, Symbolic) and isinstance(b, int) else a for a, b in zip(shape, demand, strict=True))
