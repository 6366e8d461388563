"""What to feed a model: the user's arrays and shapes where given, and random numbers for the rest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bnfold import limits
from bnfold.check.inputs.cases import Case, cases, first_guesses, variations
from bnfold.check.inputs.distributions import PIXELS
from bnfold.check.inputs.sources import INTEGER_RANGES, Source
from bnfold.check.properties import size_setters
from bnfold.check.runtime import Feeds, RunFailed, Session
from bnfold.check.user_inputs import (
    BATCH,
    ArraysLike,
    Input,
    ShapesLike,
    UnnamedDim,
    batches_for,
    bind,
    by_name,
    describe,
    parse_shapes,
    with_rank,
)
from bnfold.errors import BadInput, CouldNotVerify
from bnfold.graph.analysis import Analysis
from bnfold.graph.interface import fed_inputs
from bnfold.graph.nodes import op

_GLOBAL_EXTREMES = frozenset({"GlobalMaxPool", "ReduceMax", "ReduceMin"})


@dataclass(frozen=True)
class Sample:
    feeds: Feeds
    is_extreme: bool  # its floats may be far larger than any that the model is made for


@dataclass(frozen=True)
class _Guess:
    """A guess at what neither the model nor the user has said about the inputs."""

    sizes: Mapping[str | UnnamedDim, int]
    batches: Sequence[str | UnnamedDim]  # the dimensions that are taken for the batch
    integers: range


class Feeder:
    def __init__(
        self,
        graph: ir.Graph,
        analysis: Analysis,
        shapes: ShapesLike,
        arrays: ArraysLike,
        seed: int,
        more_thresholds: Mapping[str, Sequence[float]] = {},
    ) -> None:
        if seed < 0:
            raise BadInput("the seed must not be negative")
        _check_size("a tensor of the model", analysis.largest_bytes(), limits.ACTIVATION_BYTES)
        values = {str(value.name): value for value in fed_inputs(graph)}
        inputs = describe(values, analysis)
        self._seed, self._sizes = seed, dict[str | UnnamedDim, int]()
        for name, dims in by_name(parse_shapes(shapes), inputs, "--input-shape"):
            inputs[name] = bind(name, inputs[name], dims, self._sizes)
        self._given = batches_for(inputs, arrays)
        for name, (first, *_) in self._given.items():
            inputs[name] = bind(name, inputs[name], first.shape, self._sizes)
        self._random = {name: with_rank(name, spec) for name, spec in inputs.items() if name not in self._given}
        self._has_maximum = any(op(node) in _GLOBAL_EXTREMES for node in graph)
        setters = size_setters(graph)
        self._sources: dict[str, Source] = {}
        for name, spec in self._random.items():
            value, is_single = values[name], set(spec.dims or ()) <= {1, BATCH}
            self._sources[name] = Source.of(value, analysis, is_single, value in setters, more_thresholds.get(name, ()))

    @property
    def may_be_refused(self) -> bool:
        """Whether the model may well refuse the first samples that are tried."""
        return any(map(self._dynamic_dims, self._random.values())) or any(
            s.dtype.kind in "iu" for s in self._sources.values()
        )

    def example(self, session: Session) -> Feeds:
        """One sample that a model accepts."""
        return next(self.samples(session, thorough=True)).feeds

    def samples(self, session: Session | None, thorough: bool) -> Iterator[Sample]:
        """Samples that are as varied as the model in `session` accepts. Without a session, none is tried first."""
        guesses, failures = list(self._first_guesses()), []
        first: _Guess | None = None
        for number, case in enumerate(self._cases(guesses[0], thorough)):
            choices = self._variations(first, case.variation) if first else []
            # A switch, such as a sample rate, may call for sizes of its own.
            for guess in choices + (guesses if case.switches or not first else []):
                feeds = self._feeds(number, case, guess)
                try:
                    if session:
                        session.run(feeds)
                except RunFailed as failure:
                    failures.append(failure)
                else:
                    first = first or guess
                    yield Sample(feeds, is_extreme=case.default is PIXELS)
                    break
        if not first:
            raise RunFailed(f"{failures[0]}; if it needs other inputs, give --input-shape or --inputs")

    def _cases(self, guess: _Guess, thorough: bool) -> list[Case]:
        switches = {name: source.settings for name, source in self._sources.items() if source.settings}
        distributions = {name: source.distributions for name, source in self._sources.items()}
        count = len(variations(guess.sizes, guess.batches, thorough))
        planned = cases(switches, distributions, count, thorough, self._has_maximum) if self._sources else []
        return planned + [Case()] * (max(map(len, self._given.values()), default=1) - len(planned))

    def _dynamic_dims(self, spec: Input) -> list[str | UnnamedDim]:
        return [dim for dim in spec.dims or () if not isinstance(dim, int) and dim not in (BATCH, *self._sizes)]

    def _first_guesses(self) -> Iterator[_Guess]:
        """The later guesses take the dynamic dimensions of further inputs for the batch, as in a recurrent state."""
        dims = [own for own in map(self._dynamic_dims, self._random.values()) if own]
        everything = list(dict.fromkeys(dim for part in dims for dim in part))
        has_integers = any(source.is_guessed for source in self._sources.values())
        for others in [everything, *(dims[:1] if len(dims) > 1 else [])]:
            batches = [BATCH, *(dim for dim in everything if dim not in others)]
            for number, choice in enumerate(first_guesses(batches, others)):
                choice |= dict.fromkeys(batches, self._sizes.get(BATCH, 1))
                for integers in INTEGER_RANGES if has_integers else INTEGER_RANGES[:1]:
                    guess = _Guess(choice, batches, integers)
                    if not number or self._bytes(guess) <= limits.GENERATED_INPUT_BYTES // 64:
                        yield guess

    def _variations(self, first: _Guess, variation: int | None) -> list[_Guess]:
        """Other sizes first, and then ever smaller changes, since many models declare sizes that they cannot run."""
        varied = variations(first.sizes, first.batches, thorough=True)
        choices = [] if variation is None else varied[variation % len(varied)]
        same_batch = [choice | {dim: first.sizes[dim] for dim in first.batches} for choice in choices]
        guesses = [replace(first, sizes=choice) for choice in (same_batch if self._given else choices + same_batch)]
        guesses += (
            replace(first, integers=integers) for integers in INTEGER_RANGES[INTEGER_RANGES.index(first.integers) :]
        )
        return [guess for number, guess in enumerate(guesses) if guess not in guesses[:number]]

    def _shape(self, spec: Input, guess: _Guess) -> tuple[int, ...]:
        known = {**self._sizes, **guess.sizes}
        return tuple(dim if isinstance(dim, int) else known[dim] for dim in spec.dims or ())

    def _bytes(self, guess: _Guess) -> int:
        return sum(math.prod(self._shape(spec, guess)) * spec.dtype.itemsize for spec in self._random.values())

    def _feeds(self, number: int, case: Case, guess: _Guess) -> Feeds:
        _check_size("a sample of random inputs", self._bytes(guess), limits.GENERATED_INPUT_BYTES)
        rng = np.random.default_rng([self._seed, number])
        feeds = {name: batches[number % len(batches)] for name, batches in self._given.items()}
        for name, source in self._sources.items():
            shape = self._shape(self._random[name], guess)
            if name in case.switches:
                feeds[name] = np.full(shape, case.switches[name], source.dtype)
            else:
                feeds[name] = source.draw(rng, shape, case.distributions.get(name, case.default), guess.integers)
        return feeds


def _check_size(what: str, size: float, limit: int) -> None:
    if size > limit:
        raise CouldNotVerify(
            f"{what} would take {size / limits.GIB:,.1f} GiB, and the limit is {limit // limits.GIB} GiB"
        )
