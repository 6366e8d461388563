"""What to feed a model: the user's arrays and shapes where given, and random numbers for the rest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bnfold import limits
from bnfold.algebra.affine import Array
from bnfold.check import sizes
from bnfold.check.cases import Case, cases
from bnfold.check.runtime import Feeds, RunFailed, Session
from bnfold.check.user_inputs import ArraysLike, Input, ShapesLike, Unnamed, batches_for, bind, by_name, parse_shapes
from bnfold.check.values import PIXELS, UNIT, Normal, Range, implied_range, landmarks, table_length
from bnfold.errors import BadInput, CouldNotVerify
from bnfold.graph.analysis import Analysis
from bnfold.graph.interface import fed_inputs

_BATCH = Unnamed("", 0)
_INTEGER_RANGES = (range(10), range(2), range(1, 2), range(1))  # indices must stay within tables of unknown size
_NAMELESS = ("", "?", "none", "-1", "0")


@dataclass(frozen=True)
class _Guess:
    """What the user has not said."""

    sizes: Mapping[str | Unnamed, int]
    batches: Sequence[str | Unnamed]  # the sizes that are taken for the batch's
    integers: range


class Feeder:
    def __init__(
        self,
        graph: ir.Graph,
        analysis: Analysis,
        shapes: ShapesLike,
        arrays: ArraysLike,
        seed: int,
        more_landmarks: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if seed < 0:
            raise BadInput("the seed must not be negative")
        _check_size("a tensor of the model", analysis.largest_bytes(), limits.ACTIVATION_BYTES)
        values = {str(value.name): value for value in fed_inputs(graph)}
        inner_names = {str(dim) for value in values.values() for dim in list(value.shape or ())[1:]}
        inputs = {name: _describe(value, analysis, inner_names) for name, value in values.items()}
        self._seed, self._sizes = seed, dict[str | Unnamed, int]()
        for name, dims in by_name(parse_shapes(shapes), inputs, "--input-shape"):
            inputs[name] = bind(name, inputs[name], dims, self._sizes)
        self._given = batches_for(inputs, arrays)
        for name, (first, *_) in self._given.items():
            inputs[name] = bind(name, inputs[name], first.shape, self._sizes)
        self._random = {name: _with_rank(name, spec) for name, spec in inputs.items() if name not in self._given}
        self._tables = {name: table_length(values[name], analysis) for name in self._random}
        self._landmarks: dict[str, list[float]] = {}
        self._switches: dict[str, Sequence[float]] = {}
        self._ranges: dict[str, list[Range]] = {}
        for name, spec in self._random.items():
            marks = [*landmarks(values[name], analysis), *(more_landmarks or {}).get(name, ())]
            marks = [True, False] if spec.dtype == bool else [m for m in dict.fromkeys(marks) if _holds(spec, m)]
            if marks and set(spec.dims or ()) <= {1, _BATCH}:
                self._switches[name] = marks
            elif spec.dtype.kind in "iu":
                self._landmarks[name] = marks
            if spec.dtype.kind == "f":
                implied = implied_range(values[name], analysis)
                self._ranges[name] = [*([implied] if implied else []), *map(Normal, marks), PIXELS, UNIT]

    @property
    def is_guessing(self) -> bool:
        """Whether the model may well refuse the first samples that are tried."""
        return any(self._open(spec) or spec.dtype.kind in "iu" for spec in self._random.values())

    def example(self, session: Session) -> Feeds:
        """One sample that a model accepts."""
        return next(self.samples(session))

    def samples(self, session: Session | None = None, thorough: bool = False) -> Iterator[Feeds]:
        """Samples that are as varied as the model in `session` accepts. Without a session, none is tried first."""
        guesses = list(self._first_guesses())
        variations = len(sizes.variations(guesses[0].sizes, [_BATCH])) if self._random else 0
        planned = cases(self._switches, self._ranges, variations, thorough)
        planned += planned[:1] * (max(map(len, self._given.values()), default=0) - len(planned))
        first: _Guess | None = None
        failures = []
        for number, case in enumerate(planned):
            choices = self._variations(first, case.variation) if first else []
            # A switch, such as a sample rate, may call for sizes of its own.
            for guess in choices + (guesses if case == Case(case.switches) else []):
                sample = self._sample(number, case, guess)
                try:
                    _ = session and session.run(sample)
                except RunFailed as failure:
                    failures.append(failure)
                else:
                    first = first or guess
                    yield sample
                    break
        if not first:
            raise RunFailed(f"{failures[0]}; if it needs other inputs, give --input-shape or --inputs")

    def _open(self, spec: Input) -> list[str | Unnamed]:
        return [dim for dim in spec.dims or () if not isinstance(dim, int) and dim not in (_BATCH, *self._sizes)]

    def _first_guesses(self) -> Iterator[_Guess]:
        """What is open in inputs after the first, such as a recurrent state, may be the batch on another axis."""
        dims = [dims for spec in self._random.values() if (dims := self._open(spec))]
        everything = list(dict.fromkeys(dim for part in dims for dim in part))
        has_integers = any(spec.dtype.kind in "iu" for name, spec in self._random.items() if name not in self._switches)
        for others in [everything, *(dims[:1] if len(dims) > 1 else [])]:
            batches = [_BATCH, *(dim for dim in everything if dim not in others)]
            for number, choice in enumerate(sizes.first_guesses(batches, others)):
                choice |= dict.fromkeys(batches, self._sizes.get(_BATCH, 1))
                for integers in _INTEGER_RANGES if has_integers else _INTEGER_RANGES[:1]:
                    guess = _Guess(choice, batches, integers)
                    if not number or self._bytes(guess) <= limits.GENERATED_INPUT_BYTES // 64:
                        yield guess

    def _variations(self, first: _Guess, variation: int | None) -> list[_Guess]:
        """Other sizes and then less, as many a model claims more than it can do."""
        varied = sizes.variations(first.sizes, first.batches)
        choices = [] if variation is None else varied[variation % len(varied)]
        same_batch = [choice | {dim: first.sizes[dim] for dim in first.batches} for choice in choices]
        guesses = [replace(first, sizes=choice) for choice in (same_batch if self._given else choices + same_batch)]
        guesses += (
            replace(first, integers=integers) for integers in _INTEGER_RANGES[_INTEGER_RANGES.index(first.integers) :]
        )
        return [guess for number, guess in enumerate(guesses) if guess not in guesses[:number]]

    def _shape(self, spec: Input, guess: _Guess) -> tuple[int, ...]:
        known = {**self._sizes, **guess.sizes}
        return tuple(dim if isinstance(dim, int) else known[dim] for dim in spec.dims or ())

    def _bytes(self, guess: _Guess) -> int:
        return sum(math.prod(self._shape(spec, guess)) * spec.dtype.itemsize for spec in self._random.values())

    def _sample(self, number: int, case: Case, guess: _Guess) -> Feeds:
        _check_size("a sample of random inputs", self._bytes(guess), limits.GENERATED_INPUT_BYTES)
        rng = np.random.default_rng([self._seed, number])
        sample = {name: batches[number % len(batches)] for name, batches in self._given.items()}
        for name, spec in self._random.items():
            shape, kind = self._shape(spec, guess), spec.dtype.kind
            if name in case.switches and name not in case.ranges:
                array = np.full(shape, case.switches[name])
            elif kind in "iu":
                array = self._integers(rng, name, shape, guess.integers, with_landmarks=bool(number % 2))
            elif kind == "b":
                array = np.asarray(rng.random(shape) < 0.5)
            elif kind == "O":
                array = np.asarray(rng.integers(0, 10, shape)).astype(str)
            else:
                array = case.ranges.get(name, Normal()).draw(rng, shape)
            with np.errstate(all="ignore"):
                sample[name] = array.astype(spec.dtype, copy=False)
        return sample

    def _integers(
        self, rng: np.random.Generator, name: str, shape: tuple[int, ...], guess: range, with_landmarks: bool
    ) -> Array:
        dtype, low, high = self._random[name].dtype, guess.start, guess.stop
        if guess == _INTEGER_RANGES[0] and (table := self._tables[name]):
            high = min(table, np.iinfo(dtype).max + 1)
        elif guess == _INTEGER_RANGES[0] and dtype.itemsize == 1:  # pixels
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
        array = np.asarray(rng.integers(low, high, shape, dtype))
        marks = [mark for mark in self._landmarks[name] if not self._tables[name] or mark < high]
        if marks and with_landmarks and guess == _INTEGER_RANGES[0]:
            array = np.where(rng.random(shape) < 0.5, rng.choice(np.array(marks, dtype), shape), array)
        return array


def _holds(spec: Input, number: float) -> bool:
    if spec.dtype.kind not in "iuf":
        return False
    bounds = np.finfo(spec.dtype) if spec.dtype.kind == "f" else np.iinfo(spec.dtype)
    return float(bounds.min) <= number < float(bounds.max) + 1


def _check_size(what: str, size: float, limit: int) -> None:
    if size > limit:
        raise CouldNotVerify(
            f"{what} would take {size / limits.GIB:,.1f} GiB, and the limit is {limit // limits.GIB} GiB"
        )


def _describe(value: ir.Value, analysis: Analysis, inner_names: set[str]) -> Input:
    dtype, shape = analysis.info(value)
    if not dtype:
        raise CouldNotVerify(f"the input '{value.name}' is not a tensor, and only tensors can be fed")
    dims: list[int | str | Unnamed] = []
    for axis, dim in enumerate(shape or ()):
        name = str(value.shape[axis]) if value.shape is not None else ""
        is_named = name.lower() not in _NAMELESS and (axis or name in inner_names)
        unnamed = Unnamed(str(value.name), axis) if axis else _BATCH
        dims.append(dim if isinstance(dim, int) else name if is_named else unnamed)
    return Input(dtype.numpy(), None if shape is None else tuple(dims))


def _with_rank(name: str, spec: Input) -> Input:
    return replace(spec, dims=(_BATCH, Unnamed(name, 1))) if spec.dims is None else spec
