"""Dimensions that may be dynamic, kept as products so that a reshape can be followed under a dynamic batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count

_symbols = count()
_WHOLE = frozenset({int})


@dataclass(frozen=True, slots=True)
class Symbolic:
    """An integer times a product of symbolic dimensions."""

    factor: int
    symbols: tuple[int, ...]

    def __mul__(self, other: Dim) -> Dim:
        factor, symbols = _parts(other)
        return _join(self.factor * factor, self.symbols + symbols)

    __rmul__ = __mul__


Dim = int | Symbolic
Shape = tuple[Dim, ...]


def unknown() -> Symbolic:
    return Symbolic(1, (next(_symbols),))


def any_integer() -> Symbolic:
    """An unknown number that, unlike a size, may be negative. The sign of its symbol marks it."""
    return Symbolic(1, (-1 - next(_symbols),))


def may_be_negative(dim: Dim) -> bool:
    factor, symbols = _parts(dim)
    return min([factor, *symbols]) < 0


def is_zero_only_with(dim: Dim, other: Dim) -> bool:
    """Whether `other` is zero whenever `dim` is."""
    return dim != 0 and set(_parts(dim)[1]) <= set(_parts(other)[1])


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def ratio(top: Dim, bottom: Dim) -> Dim | None:
    """The quotient, if the division is known to leave no remainder."""
    (top_factor, top_symbols), (bottom_factor, bottom_symbols) = _parts(top), _parts(bottom)
    if not bottom_factor or top_factor % bottom_factor:
        return None
    left = Counter(top_symbols)
    left.subtract(bottom_symbols)
    return None if -left else _join(top_factor // bottom_factor, tuple(left.elements()))


def fixed(shape: Iterable[Dim | None] | None) -> tuple[int, ...] | None:
    """The shape, if none of it is dynamic."""
    if shape is None:
        return None
    dims = tuple(shape)
    return dims if _WHOLE.issuperset(map(type, dims)) else None  # type: ignore[return-value]


def substituted(dim: Dim, sizes: Mapping[Dim, int]) -> Dim:
    """The size with numbers in place of the symbols that `sizes` has."""
    factor, symbols = _parts(dim)
    return factor * product(sizes.get(each := Symbolic(1, (symbol,)), each) for symbol in symbols)


def _parts(dim: Dim) -> tuple[int, tuple[int, ...]]:
    return (dim.factor, dim.symbols) if isinstance(dim, Symbolic) else (int(dim), ())


def _join(factor: int, symbols: tuple[int, ...]) -> Dim:
    if len(symbols) > 16:  # repeated squaring must not grow without end
        return any_integer() if min(factor, *symbols) < 0 else unknown()
    return Symbolic(factor, tuple(sorted(symbols))) if factor and symbols else factor
