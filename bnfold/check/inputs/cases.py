"""What each sample is meant to try."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from bnfold.check.inputs.values import PIXELS, STANDARD, UNIT, Flat, Range

_MOST_SETTINGS = 32
_SETTINGS_IN_FULL = 4  # this many are tried with every range and size


@dataclass(frozen=True)
class Case:
    variation: int | None = None  # which of `sizes.variations` it takes, if not the first sample's sizes
    default: Range = STANDARD  # of floats
    ranges: Mapping[str, Range] = field(default_factory=dict)  # of the inputs that do not take the default
    switches: Mapping[str, int] = field(default_factory=dict)  # the value of each flag, sample rate and the like


def cases(
    switches: Mapping[str, Sequence[int]],
    ranges: Mapping[str, Sequence[Range]],
    variations: int,
    thorough: bool,
    has_maximum: bool,
) -> list[Case]:
    """`ranges` are those that the model itself suggests for its inputs.

    Thorough cases change one thing at a time, since large inputs can saturate a model and hide what an odd size shows.
    A rewrite is checked right where it is made, so for a fold each case can try a size and a range at once.
    """
    suggested = [
        Case(ranges={name: choices[number % len(choices)] for name, choices in ranges.items() if choices})
        for number in range(max(map(len, ranges.values()), default=0))
    ]
    if thorough:
        # A model that subtracts 128 first may make nothing of standard normal numbers.
        resized = [replace(case, variation=number) for number in range(variations) for case in [Case(), *suggested[:1]]]
        first, others = Case(), [*resized, *suggested, Case(default=PIXELS), Case(default=UNIT)]
        if has_maximum:
            others += (Case(variation=0, default=Flat(axis)) for axis in (1, 1, -1, -1))
    else:
        last = (
            [replace(case, variation=1) for case in suggested or [Case(default=UNIT)]] if variations > 1 else suggested
        )
        first, others = Case(default=PIXELS), [Case(variation=0), *last]
    settings = _settings(switches)
    planned = [replace(first, switches=setting) for setting in settings]
    return planned + [replace(case, switches=setting) for case in others for setting in settings[:_SETTINGS_IN_FULL]]


def _settings(switches: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    """Every combination if they are few, and else every value."""
    if math.prod(map(len, switches.values())) > _MOST_SETTINGS:
        first = {name: values[0] for name, values in switches.items()}
        singles = (first | {name: value} for name, values in switches.items() for value in values[1:])
        return [first, *singles][:_MOST_SETTINGS]
    return [dict(zip(switches, values, strict=True)) for values in product(*switches.values())]
