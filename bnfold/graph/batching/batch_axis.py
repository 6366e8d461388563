"""Which of the dimensions that a user changes is the batch."""

import re
from typing import NamedTuple

import onnx_ir as ir

from bnfold.errors import BadInput
from bnfold.graph.preparing.input_shapes import Request, Sizes, sizes_of

_BATCH_NAME = re.compile(r".*batch.*|bs", re.IGNORECASE)
_TIME_NAME = re.compile(r"t|(seq|time|len|frame|step).*", re.IGNORECASE)


class BatchChange(NamedTuple):
    axes: dict[ir.Value, int]
    old: int
    new: int | str | None

    def applied(self, request: Request, size: int | str) -> dict[ir.Value, Sizes]:
        """The request with this batch size."""
        return {
            value: tuple(size if axis == self.axes.get(value) else each for axis, each in enumerate(sizes))
            for value, sizes in request.items()
        }


class _Change(NamedTuple):
    value: ir.Value
    axis: int
    old: int | str | None
    new: int | str | None


def find_batch_change(request: Request) -> BatchChange | None:
    """The batch is the dimension that is named so, or else the first. Other inputs may have it on any axis."""
    dimensions = [
        _Change(value, axis, old, new)
        for value, sizes in request.items()
        for axis, (old, new) in enumerate(zip(sizes_of(value) or (), sizes, strict=False))
    ]
    changed = [each for each in dimensions if isinstance(each.old, int) and each.old != each.new]
    named = [each for each in changed if _BATCH_NAME.fullmatch(str(each.new))]
    first = [each for each in changed if each.axis == 0 and not _TIME_NAME.fullmatch(str(each.new))]
    if not (candidates := named or first):
        return None
    _, _, old, new = candidates[0]
    assert isinstance(old, int)
    if any((each.old, each.new) != (old, new) for each in candidates):
        raise BadInput("--set-shape must give all inputs one batch size, and they must have had one")
    axes: dict[ir.Value, int] = {}
    for each in dimensions:
        if each.new != new or not (each.old == old or _joins_batch(each)):
            continue
        if each.value in axes and isinstance(new, str):
            raise BadInput(f"--set-shape has the batch '{new}' twice in the input '{each.value.name}'")
        axes.setdefault(each.value, each.axis)
    return BatchChange(axes, old, new)


def _joins_batch(change: _Change) -> bool:
    """Whether a dimension that gets the batch's new size is a batch that was dynamic already."""
    if isinstance(change.old, int) or change.new is None:
        return False
    if isinstance(change.new, str) or _BATCH_NAME.fullmatch(str(change.old)):
        return True
    return change.axis == 0 and not _TIME_NAME.fullmatch(str(change.old))  # any other may have that size by chance
