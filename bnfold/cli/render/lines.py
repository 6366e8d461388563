"""A line of a report, and the ways to put numbers into one."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from bnfold.reports import Shapes
from bnfold.text import printable

WIDEST = 200


class Line(NamedTuple):
    """With an empty label, the text is indented to continue the line above. With None it is not indented."""

    label: str | None
    text: str
    style: str = ""
    width: int | None = None  # past which its middle is cut out

    def __str__(self) -> str:
        return self.text if self.label is None else f"{self.label:<12}{self.text}"

    def wrapped(self) -> list[Line]:
        """The line itself if it is not too wide, or else a short paragraph."""
        if len(str(self)) <= WIDEST:
            return [self]
        parts = textwrap.wrap(printable(self.text), 108, break_long_words=False, break_on_hyphens=False)
        first, *rest = [*parts[:2], " ".join(parts[2:])]
        return [self._replace(text=first), *(Line("", text, self.style) for text in rest if text)]


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def rounded(number: int, unit: str = "") -> str:
    """Three digits, as in 46.8 MB."""
    power = min((len(str(int(float(f"{number:.3g}")))) - 1) // 3, 4)
    return f"{number / 1000**power:.3g} {' kMGT'[power].strip()}{unit}".strip()


def change(before: int, after: int) -> str:
    """As a percentage, or nothing if that would be zero."""
    percent = math.trunc(100 * (after - before) / before) if before else 0
    return f" ({percent:+}%)" if percent else ""


def dims(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def shapes(*samples: Shapes) -> str:
    """Each input with the shapes that it had, each of them once."""
    names = dict.fromkeys(name for sample in samples for name in sample)
    seen = {name: dict.fromkeys(dims(sample[name]) for sample in samples if name in sample) for name in names}
    return "; ".join(f"{name} {', '.join(each)}" for name, each in seen.items()) or "no inputs"
