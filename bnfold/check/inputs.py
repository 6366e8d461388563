"""What to feed a model: the user's arrays and shapes where given, and random numbers for the rest."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold import limits
from bnfold.algebra.affine import Array
from bnfold.check.runtime import Feeds, RunFailed, Session
from bnfold.check.user_inputs import ArraysLike, Input, ShapesLike, batches_for, bind, by_name, parse_shapes
from bnfold.errors import BadInput, CouldNotVerify
from bnfold.graph.analysis import Analysis
from bnfold.graph.interface import fed_inputs
from bnfold.graph.nodes import attribute, op, required

_BATCH = "\0batch"
_SIZES = (64, 224, 256, 320, 512, 640, 32, 16, 8, 4, 3, 2, 1)  # many models need a multiple of 32
_INTEGER_RANGES = ((0, 10), (0, 2), (1, 2), (0, 1))  # indices must stay within tables of unknown size
_NAMELESS = ("", "?", "none", "-1", "0")


class _Guess(NamedTuple):
    """What the user has not said."""

    batch: int
    size: int
    integers: tuple[int, int]
    step: int = 0  # each further open size is this much larger


class Feeder:
    def __init__(self, graph: ir.Graph, analysis: Analysis, shapes: ShapesLike, arrays: ArraysLike, seed: int) -> None:
        if seed < 0:
            raise BadInput("the seed must not be negative")
        _check_size("a tensor of the model", analysis.largest_bytes(), limits.ACTIVATION_BYTES)
        values = fed_inputs(graph)
        inner_names = {str(dim) for value in values for dim in list(value.shape or ())[1:]}
        inputs = {value.name or "": _describe(value, analysis, inner_names) for value in values}
        self._sizes: dict[str, int] = {}
        for name, dims in by_name(parse_shapes(shapes), inputs, "--input-shape"):
            inputs[name] = bind(name, inputs[name], dims, self._sizes)
        self._given = batches_for(inputs, arrays)
        for name, (first, *_) in self._given.items():
            inputs[name] = bind(name, inputs[name], first.shape, self._sizes)
        self._random = {name: _with_rank(spec) for name, spec in inputs.items() if name not in self._given}
        words = (dim for spec in self._random.values() for dim in spec.dims or () if isinstance(dim, str))
        self._open = [word for word in dict.fromkeys(words) if word != _BATCH and word not in self._sizes]
        self._flags = [
            name for name, spec in self._random.items() if spec.dtype == bool and set(spec.dims or ()) <= {1}
        ]
        self._seed = seed

    def example(self, session: Session) -> Feeds:
        """One sample that a model accepts."""
        return self.first_working(session)[0][0]

    def first_working(self, session: Session) -> tuple[list[Feeds], list[dict[str, Any]]]:
        """Samples that a model accepts, as varied as it allows, and what it makes of them."""
        failures: list[RunFailed] = []

        def first_of(number: int, guesses: Iterator[_Guess]) -> tuple[_Guess, Feeds, dict[str, Any]]:
            for guess in guesses:
                try:
                    return guess, (sample := self._sample(number, guess)), session.run(sample)
                except RunFailed as failure:
                    failures.append(failure)
            raise RunFailed(f"{failures[0]}; if it needs other inputs, give --input-shape or --inputs")

        runs = [first_of(0, self._guesses())]
        random_samples = 4 if len(self._flags) > 1 else 2 if self._random else 1
        for number in range(1, max([random_samples, *map(len, self._given.values())])):
            runs.append(first_of(number, self._variations(runs[0][0])))
        return [sample for _, sample, _ in runs], [result for _, _, result in runs]

    def _guesses(self) -> Iterator[_Guess]:
        has_integers = any(spec.dtype.kind in "iu" for spec in self._random.values())
        for size in _SIZES if self._open else _SIZES[:1]:
            for integers in _INTEGER_RANGES if has_integers else _INTEGER_RANGES[:1]:
                guess = _Guess(self._sizes.get(_BATCH, 1), size, integers)
                if size == _SIZES[0] or self._bytes(guess) <= limits.GENERATED_INPUT_BYTES // 64:
                    yield guess

    def _variations(self, first: _Guess) -> Iterator[_Guess]:
        """Another batch size and unequal open sizes, and then less, as many a model claims more than it can do."""
        batches = [first.batch] if self._given else [3 if first.batch != 3 else 1, first.batch]
        steps = [32 if first.size >= 32 else 1, 0] if self._open else [0]
        yield from (first._replace(batch=batch, step=step) for batch in batches for step in steps)
        yield from (first._replace(integers=integers) for integers in _INTEGER_RANGES[1:] if integers != first.integers)

    def _shape(self, spec: Input, guess: _Guess) -> tuple[int, ...]:
        # Two steps tell height from width, and more would only make the sample large.
        sizes = {word: guess.size + guess.step * (1 - place % 2) for place, word in enumerate(self._open)}
        sizes |= self._sizes | {_BATCH: guess.batch}
        return tuple(dim if isinstance(dim, int) else sizes[dim] for dim in spec.dims or ())

    def _bytes(self, guess: _Guess) -> int:
        return sum(math.prod(self._shape(spec, guess)) * spec.dtype.itemsize for spec in self._random.values())

    def _sample(self, number: int, guess: _Guess) -> Feeds:
        _check_size("a sample of random inputs", self._bytes(guess), limits.GENERATED_INPUT_BYTES)
        rng = np.random.default_rng([self._seed, number])
        sample = {name: batches[number % len(batches)] for name, batches in self._given.items()}
        sample |= {name: _random(rng, spec, self._shape(spec, guess), guess) for name, spec in self._random.items()}
        for place, name in enumerate(self._flags):  # they count in binary, so that each branch of an If runs
            sample[name] = np.full_like(sample[name], not number >> place % 2 & 1)
        return sample


def _check_size(what: str, size: float, limit: int) -> None:
    if size > limit:
        raise CouldNotVerify(
            f"{what} would take {size / limits.GIB:,.1f} GiB, and the limit is {limit // limits.GIB} GiB"
        )


def _random(rng: np.random.Generator, spec: Input, shape: tuple[int, ...], guess: _Guess) -> Array:
    if (kind := spec.dtype.kind) == "b":
        return np.asarray(rng.random(shape, np.float32) < 0.5)
    if kind == "O":
        return np.asarray(rng.integers(0, 10, shape)).astype(str).astype(object)
    if kind not in "iu":
        return np.asarray(rng.standard_normal(shape, np.float32)).astype(spec.dtype, copy=False)
    low, high = guess.integers
    if guess.integers == _INTEGER_RANGES[0] and spec.table:
        high = spec.table
    elif guess.integers == _INTEGER_RANGES[0] and spec.dtype.itemsize == 1:  # pixels
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max + 1
    return np.asarray(rng.integers(low, high, shape, spec.dtype))


def _describe(value: ir.Value, analysis: Analysis, inner_names: set[str]) -> Input:
    dtype, shape = analysis.info(value)
    if not dtype:
        raise CouldNotVerify(f"the input '{value.name}' is not a tensor, and only tensors can be fed")
    dims: list[int | str] = []
    for axis, dim in enumerate(shape or ()):
        name = str(value.shape[axis]) if value.shape is not None else ""
        is_named = name.lower() not in _NAMELESS and (axis or name in inner_names)
        dims.append(dim if isinstance(dim, int) else name if is_named else f"{value.name}\0{axis}" if axis else _BATCH)
    lookups = (
        node for node, index in value.uses() if (op(node), index) == ("Gather", 1) and not attribute(node, "axis")
    )
    lengths = [shape[0] for node in lookups if (shape := analysis.shape(required(node))) and isinstance(shape[0], int)]
    return Input(dtype.numpy(), None if analysis.shape(value) is None else tuple(dims), min(lengths, default=None))


def _with_rank(spec: Input) -> Input:
    return spec._replace(dims=(_BATCH, "")) if spec.dims is None else spec
