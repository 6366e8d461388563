"""What to feed a model: the user's arrays and shapes where given, and random numbers for the rest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import onnx_ir as ir

from bnfold import limits
from bnfold.check.inputs.cases import STEP, Case, cases, first_guesses, lengthened, variations
from bnfold.check.inputs.distributions import PIXELS
from bnfold.check.inputs.extent import Extent, extent_of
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
from bnfold.text import listing

_GLOBAL_EXTREMES = frozenset({"GlobalMaxPool", "ReduceMax", "ReduceMin"})
_MOST_GUESSED_BYTES = limits.GENERATED_INPUT_BYTES // 64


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
    has_past: bool = False  # masks cover earlier tokens too, whose keys and values are further inputs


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

    def extent(self, model: ir.Model, analysis: Analysis) -> Extent:
        """How long the samples must be. The model must be as it was given."""
        if not (dims := {name: own for name, spec in self._random.items() if (own := self._dynamic_dims(spec))}):
            return Extent()
        first = next(self._first_guesses(STEP))
        specs = {value: self._random[name] for value in model.graph.inputs if (name := str(value.name)) in self._random}

        def shapes_at(length: int) -> dict[ir.Value, tuple[int, ...]]:
            guess = replace(first, sizes={**first.sizes, **{dim: length for own in dims.values() for dim in own}})
            return {value: self._shape(spec, guess) for value, spec in specs.items()}

        grows = any(self._sources[name].sets_size and self._sources[name].is_guessed for name in dims)
        return extent_of(model, analysis, shapes_at, max(map(len, dims.values())), grows)

    def example(self, session: Session) -> Feeds:
        """One sample that a model accepts."""
        return next(self.samples(session, thorough=True, extent=Extent())).feeds

    def samples(self, session: Session | None, thorough: bool, extent: Extent) -> Iterator[Sample]:
        """Samples that are as varied as the model in `session` accepts. Without a session, none is tried first."""
        step = STEP if thorough else extent.step  # a fault of unknown origin may lie at any position
        guesses, failures = list(self._first_guesses(step)), []
        first: _Guess | None = None
        for number, case in enumerate(self._cases(guesses[0], thorough, extent.longer)):
            choices = self._choices(first, case, step) if first else []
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
            tried = [f"'{name}' {list(self._shape(spec, guesses[0]))}" for name, spec in self._random.items()]
            than = f" than {listing(tried, 3)}" if tried else ""
            raise RunFailed(f"{failures[0]}; if it needs other inputs{than}, give --input-shape or --inputs")

    def _cases(self, guess: _Guess, thorough: bool, longer: int | None) -> list[Case]:
        switches = {name: source.settings for name, source in self._sources.items() if source.settings}
        distributions = {name: source.distributions for name, source in self._sources.items()}
        count = len(variations(guess.sizes, guess.batches, thorough))
        planned = cases(switches, distributions, count, thorough, self._has_maximum, longer) if self._sources else []
        return planned + [Case()] * (max(map(len, self._given.values()), default=1) - len(planned))

    def _dynamic_dims(self, spec: Input) -> list[str | UnnamedDim]:
        return [dim for dim in spec.dims or () if not isinstance(dim, int) and dim not in (BATCH, *self._sizes)]

    def _first_guesses(self, step: int) -> Iterator[_Guess]:
        """The later guesses take the dynamic dimensions of further inputs for the batch, as in a recurrent state."""
        dims = [own for own in map(self._dynamic_dims, self._random.values()) if own]
        everything = list(dict.fromkeys(dim for part in dims for dim in part))
        has_integers = any(source.is_guessed for source in self._sources.values())
        pasts = (False, True) if self._mask_lengths else (False,)
        for others in [everything, *(dims[:1] if len(dims) > 1 else [])]:
            batches = [BATCH, *(dim for dim in everything if dim not in others)]
            for number, choice in enumerate(first_guesses(batches, others, step)):
                choice |= dict.fromkeys(batches, self._sizes.get(BATCH, 1))
                for integers, has_past in product(INTEGER_RANGES if has_integers else INTEGER_RANGES[:1], pasts):
                    guess = _Guess(choice, batches, integers, has_past)
                    if not number or self._bytes(guess) <= _MOST_GUESSED_BYTES:
                        yield guess

    def _choices(self, first: _Guess, case: Case, step: int) -> list[_Guess]:
        """Other sizes first, and then ever smaller changes, since many models declare sizes that they cannot run."""
        if case.length:
            guesses = [replace(first, sizes=sizes) for sizes in lengthened(first.sizes, first.batches, case.length)]
            return [guess for guess in guesses if self._bytes(guess) <= _MOST_GUESSED_BYTES]
        # A model that has refused the short first guess needs whole steps.
        step = step if 2 * step in first.sizes.values() else STEP
        varied = variations(first.sizes, first.batches, True, step)
        choices = [] if case.variation is None else varied[case.variation % len(varied)]
        same_batch = [choice | {dim: first.sizes[dim] for dim in first.batches} for choice in choices]
        guesses = [replace(first, sizes=choice) for choice in (same_batch if self._given else choices + same_batch)]
        guesses += (
            replace(first, integers=integers) for integers in INTEGER_RANGES[INTEGER_RANGES.index(first.integers) :]
        )
        return [guess for number, guess in enumerate(guesses) if guess not in guesses[:number]]

    @cached_property
    def _mask_lengths(self) -> dict[str | UnnamedDim, int | str | UnnamedDim]:
        """A decoder's mask is as long as its cache and its new tokens together. For each such length, the tokens'."""
        masks = [name for name in self._random if self._sources[name].is_mask]
        others = [spec.dims for name, spec in self._random.items() if name not in masks and spec.dims and spec.dims[1:]]
        lengths = {dim for name in masks for dim in self._dynamic_dims(self._random[name])[-1:]}.difference(*others)
        return dict.fromkeys(lengths, min(others, key=len)[1]) if others else {}

    def _shape(self, spec: Input, guess: _Guess) -> tuple[int, ...]:
        known = {**self._sizes, **guess.sizes}
        for length, tokens in self._mask_lengths.items() if guess.has_past else ():
            known[length] += tokens if isinstance(tokens, int) else known[tokens]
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
