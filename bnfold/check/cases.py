"""What each sample is meant to try."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from bnfold.check.values import Range

_MOST_SETTINGS = 32
_SETTINGS_IN_FULL = 4  # this many are tried with every range and size


@dataclass(frozen=True)
class Case:
    switches: Mapping[str, float] = field(default_factory=dict)  # the value of each flag, sample rate and the like
    variation: int | None = None  # which of `sizes.variations` it takes, if not the first sample's sizes
    ranges: Mapping[str, Range] = field(default_factory=dict)  # standard normal for an input that is not named


def cases(
    switches: Mapping[str, Sequence[float]], ranges: Mapping[str, Sequence[Range]], variations: int, thorough: bool
) -> list[Case]:
    """Each setting of the switches, and then other sizes and ranges.

    Thorough cases change one thing at a time, since large inputs can saturate a model and hide what an odd size shows.
    Rewrites are checked right where they are made, so for them each case can try a size and a range at once.
    """
    resized = [Case(variation=number) for number in range(variations)]
    rescaled = [Case(ranges=choice) for choice in _side_by_side(ranges)]
    others = resized + rescaled
    if not thorough:
        others = [
            replace(
                rescaled[number] if number < len(rescaled) else Case(),
                variation=number if number < variations else None,
            )
            for number in range(max(min(variations, 2), len(rescaled) - 1))
        ]
    settings = _settings(switches)
    plain = [Case(setting) for setting in settings]
    return plain + [replace(case, switches=setting) for case in others for setting in settings[:_SETTINGS_IN_FULL]]


def _settings(switches: Mapping[str, Sequence[float]]) -> list[dict[str, float]]:
    """Every combination if they are few, and else every value."""
    if math.prod(map(len, switches.values())) > _MOST_SETTINGS:
        first = {name: values[0] for name, values in switches.items()}
        singles = (first | {name: value} for name, values in switches.items() for value in values[1:])
        return [first, *singles][:_MOST_SETTINGS]
    return [dict(zip(switches, values, strict=True)) for values in product(*switches.values())]


def _side_by_side(ranges: Mapping[str, Sequence[Range]]) -> Iterator[dict[str, Range]]:
    for number in range(max(map(len, ranges.values()), default=0)):
        yield {name: choices[number % len(choices)] for name, choices in ranges.items()}
