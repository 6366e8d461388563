"""What each sample is meant to try: its sizes, its distribution of floats, and its settings of flags."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TypeVar

from bnfold.check.inputs.distributions import PIXELS, STANDARD, UNIT, Distribution, Flat

Dim = TypeVar("Dim", bound=Hashable)

STEP = 32  # many networks need sizes that are a multiple of this
_SIZES = (64, 224, 256, 320, 512, 640, 32, 16, 8, 4, 3, 2, 1)
_MOST_SETTINGS = 32
_SETTINGS_IN_FULL = 4  # settings that are tried with every distribution and size; the others get one sample


@dataclass(frozen=True)
class Case:
    variation: int | None = None  # which of `variations` it takes, if not the first sample's sizes
    length: int | None = None  # of its dynamic dimensions other than the batch, in place of a variation
    default: Distribution = STANDARD  # of floats
    distributions: Mapping[str, Distribution] = field(
        default_factory=dict
    )  # of the inputs that do not take the default
    switches: Mapping[str, int] = field(default_factory=dict)  # the value of each flag, sample rate and the like


def cases(
    switches: Mapping[str, Sequence[int]],
    distributions: Mapping[str, Sequence[Distribution]],
    variations: int,
    thorough: bool,
    has_maximum: bool,
    longer: int | None,
) -> list[Case]:
    """`distributions` are those that the model itself suggests for its inputs, and `longer` a length that it needs.

    Thorough cases change one thing at a time, since large inputs can saturate a model and hide what an odd size shows.
    A fold is checked at each rewrite, where nothing is hidden yet, so its cases change several things at once.
    """
    suggested = [
        Case(distributions={name: choices[number % len(choices)] for name, choices in distributions.items() if choices})
        for number in range(max(map(len, distributions.values()), default=0))
    ]
    long = [replace(case, length=longer) for case in suggested[:1] or [Case()] if longer]
    if thorough:
        # Standard normal numbers may all look alike to a model that subtracts 128, so try its own distribution too.
        resized = [replace(case, variation=number) for number in range(variations) for case in [Case(), *suggested[:1]]]
        first, others = Case(), [*resized, *suggested, Case(default=PIXELS), Case(default=UNIT), *long]
        if has_maximum:
            others += (Case(variation=0, default=Flat(axis)) for axis in (1, 1, -1, -1))
    else:
        last = (
            [replace(case, variation=1) for case in suggested or [Case(default=UNIT)]] if variations > 1 else suggested
        )
        first, others = Case(default=PIXELS), [Case(variation=0), *long, *last]
    settings = _settings(switches)
    planned = [replace(first, switches=setting) for setting in settings]
    return planned + [replace(case, switches=setting) for case in others for setting in settings[:_SETTINGS_IN_FULL]]


def _settings(switches: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    """Every combination of the switches' values if there are few, and otherwise each value once."""
    if math.prod(map(len, switches.values())) > _MOST_SETTINGS:
        first = {name: values[0] for name, values in switches.items()}
        singles = (first | {name: value} for name, values in switches.items() for value in values[1:])
        return [first, *singles][:_MOST_SETTINGS]
    return [dict(zip(switches, values, strict=True)) for values in product(*switches.values())]


def first_guesses(batches: Collection[Dim], others: Collection[Dim], step: int = STEP) -> list[dict[Dim, int]]:
    """Sizes for a first sample, to be tried in order until the model runs."""
    sizes = dict.fromkeys([2 * step, *(_SIZES if others else ())])
    return [dict.fromkeys(batches, 1) | dict.fromkeys(others, size) for size in sizes]


def variations(
    first: Mapping[Dim, int], batches: Collection[Dim], thorough: bool = False, step: int = STEP
) -> list[list[dict[Dim, int]]]:
    """For each further sample, sizes to be tried in order. A model may well run on none of a list.

    The first list changes every size. The others have odd sizes, and exist only if more than the batch is dynamic.
    """
    others = [dim for dim in first if dim not in batches]
    more = {dim: 3 if size == 2 else 2 for dim, size in first.items() if dim in batches}

    def moved(*steps: int) -> dict[Dim, int]:
        return {**first, **{dim: max(first[dim] + steps[n % len(steps)], 1) for n, dim in enumerate(others)}}

    changes = [moved(step, 2 * step), moved(step), {**first, **{dim: 2 * first[dim] for dim in others}}]
    changes.append(moved(-1))
    # Halved again and again, 65 stays odd where a layer rounds up, and 63 where it rounds down.
    uneven = [[moved(1, -1), moved(1)], [moved(-1, 1), moved(-1)]]
    if thorough:  # sizes that become odd only after a few strides, and small ones, where the borders matter
        small = [{**first, **{dim: first[dim] // part + 1 for dim in others}} for part in (16, 8, 2)]
        uneven += [[moved(2, 4)], [moved(8, 16)], small, small[1:]]
    return [[sizes | more for sizes in changes], *(uneven if others else [])]


def lengthened(first: Mapping[Dim, int], batches: Collection[Dim], length: int) -> list[dict[Dim, int]]:
    """Sizes of at least `length`, to be tried in order."""
    lengths = dict.fromkeys([STEP * math.ceil(length / STEP), 1 << (length - 1).bit_length()])
    return [{dim: size if dim in batches else max(size, each) for dim, size in first.items()} for each in lengths]
