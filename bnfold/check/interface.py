"""Which input or output of one model stands for which of another. Each function raises CheckFailed on a mismatch."""

from collections.abc import Iterable

import onnx_ir as ir

from bnfold.errors import CheckFailed
from bnfold.graph.interface import fed_inputs, overridable


def pair_inputs(first: ir.Model, second: ir.Model, by_position: bool = False) -> dict[str, str]:
    """For each input that callers of the first model feed, its name in the second."""
    own, other = (_by_name(fed_inputs(model.graph)) for model in (first, second))
    if len(own) != len(other) or not (by_position or own.keys() == other.keys()):
        raise _mismatch("inputs", list(own), list(other))
    pairs = dict(zip(own, other if by_position else own, strict=True))
    for name, twin in pairs.items():
        a, b = own[name], other[twin]
        if a.dtype != b.dtype or (a.shape is not None and b.shape is not None and _sizes(a.shape) != _sizes(b.shape)):
            raise CheckFailed(f"the input '{name}' differs: {a.dtype} {a.shape} against {b.dtype} {b.shape}")
    return pairs


def pair_outputs(first: ir.Model, second: ir.Model, by_position: bool = False) -> dict[str, str]:
    """For each output of the first model, its name in the second. Callers rely on their order too."""
    own, other = (list(_by_name(model.graph.outputs)) for model in (first, second))
    if len(own) != len(other) or not (by_position or own == other):
        raise _mismatch("outputs", own, other)
    return dict(zip(own, other, strict=True))


def check_overridable(first: ir.Model, second: ir.Model) -> None:
    """Make sure that the weights which callers may set are still inputs."""
    if lost := _by_name(overridable(first)).keys() - _by_name(second.graph.inputs).keys():
        raise CheckFailed(f"the inputs differ: only the original lets callers set {sorted(lost)}")


def _mismatch(what: str, own: list[str], other: list[str]) -> CheckFailed:
    only_names = len(own) == len(other) and set(own) != set(other)
    advice = "; --by-position pairs them by order" if only_names else ""
    return CheckFailed(f"the {what} differ: {own} against {other}{advice}")


def _by_name(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {str(value.name): value for value in values}


def _sizes(shape: ir.Shape) -> list[int | None]:
    return [dim if isinstance(dim, int) and dim > 0 else None for dim in shape]
