"""What to feed a model: the user's arrays and shapes where given, and random numbers for the rest."""

import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold import limits
from bnfold.algebra.affine import Array
from bnfold.check.runtime import Feeds, RunFailed, Session
from bnfold.errors import BadInput, CouldNotVerify, root_cause
from bnfold.graph.facts import Facts

Dims = tuple[int | str, ...]  # a string stands for an open size
ShapesLike = str | Iterable[str] | Mapping[str, Sequence[int]] | Sequence[int]
ArraysLike = str | os.PathLike[str] | Mapping[str, Array] | None

_BATCH = "\0batch"
_SIZES = (64, 224, 256, 320, 512, 640, 32, 16, 8, 4, 3, 2, 1)  # many models need a multiple of 32
_INTEGER_RANGES = ((0, 10), (0, 2), (1, 2), (0, 1))  # indices must stay within tables of unknown size
_MOST_SAMPLES = 8


def parse_shapes(shapes: ShapesLike) -> list[tuple[str | None, Dims]]:
    """Read shapes such as `1,3,224,224`, `image:1x3x224x224` or `[batch, 3, 224, 224]`."""
    if isinstance(shapes, Mapping):
        return [(name, _parse_dims(",".join(map(str, dims)))) for name, dims in shapes.items()]
    items = [shapes] if isinstance(shapes, str) else list(shapes)
    if not all(isinstance(item, str) for item in items):
        return [(None, _parse_dims(",".join(map(str, items))))]
    parts = (re.fullmatch(r"(?:(.*)[:=])?(.*)", str(item), re.DOTALL) for item in items)
    return [(part[1].strip() if part[1] else None, _parse_dims(part[2])) for part in parts if part]


def _parse_dims(text: str) -> Dims:
    inner = text.strip().removeprefix("torch.Size").strip("()[] ,")
    words = re.split(r"\s*,\s*" if "," in inner else r"\s*[xX\u00d7*]\s*|\s+", inner) if inner else []
    if not text.strip() or not all(re.fullmatch(r"0*[1-9][0-9]{0,11}|-1|\?|[A-Za-z_]\w*", word) for word in words):
        raise BadInput(f"cannot read the shape '{text}': write sizes of 1 or more, as in 1,3,224,224")
    return tuple(int(word) if word.isdigit() else word for word in words)


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with Path(path).open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            return {"": stored} if isinstance(stored, np.ndarray) else {name: stored[name] for name in stored.files}
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from None
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        cause = "" if "pickle" in str(error) else f" ({root_cause(error)})"
        raise BadInput(f"{path} is not an .npz file of plain arrays, as numpy.savez writes{cause}") from None


class _Input(NamedTuple):
    dtype: np.dtype[Any]
    dims: Dims | None


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """An input with an initializer is a weight."""
    return [value for value in graph.inputs if not value.is_initializer()]


@dataclass(frozen=True)
class Feeder:
    """A model's inputs, and what the user said about them."""

    inputs: dict[str, _Input]
    arrays: list[Feeds]
    sizes: dict[str, int]
    seed: int

    @classmethod
    def of(
        cls, graph: ir.Graph, facts: Facts, shapes: ShapesLike = (), arrays: ArraysLike = None, seed: int = 0
    ) -> "Feeder":
        if seed < 0:
            raise BadInput("the seed must not be negative")
        if (largest := facts.largest_bytes()) > limits.ACTIVATION_BYTES:
            raise CouldNotVerify(
                f"the model has a tensor of {largest / limits.GIB:,.1f} GiB,"
                f" and the limit is {limits.ACTIVATION_BYTES // limits.GIB} GiB"
            )
        inputs = {value.name or "": _describe(value, facts) for value in fed_inputs(graph)}
        sizes: dict[str, int] = {}
        for name, dims in _by_name(parse_shapes(shapes), inputs, "--input-shape"):
            inputs[name] = _bind(name, inputs[name], dims, sizes)
        given = {} if arrays is None else arrays if isinstance(arrays, Mapping) else read_arrays(arrays)
        keyed = [(None if re.fullmatch(r"(arr_\d+)?", k) and k not in inputs else k, a) for k, a in given.items()]
        pieces = {name: _fit(name, inputs[name], np.asarray(a)) for name, a in _by_name(keyed, inputs, "--inputs")}
        for name, (first, *_) in pieces.items():
            inputs[name] = _bind(name, inputs[name], first.shape, sizes)
        number = max(map(len, pieces.values()), default=0)
        return cls(inputs, [{name: p[i % len(p)] for name, p in pieces.items()} for i in range(number)], sizes, seed)

    def first_working(self, session: Session) -> tuple[list[Feeds], list[dict[str, Any]]]:
        """At least two samples that a model accepts, of two batch sizes if it can, and what it makes of them."""
        failures = []
        for size, integers in self._guesses():
            batch = self.sizes.get(_BATCH, 1)
            samples = [self._sample(i, batch, size, integers) for i in range(max(len(self.arrays), 1))]
            try:
                results = [session.run(sample) for sample in samples]
            except RunFailed as failure:
                failures.append(failure)
                continue
            if self.arrays and self.arrays[0].keys() == self.inputs.keys():
                return samples, results
            # Many a model claims an open batch, and then reshapes to a fixed one.
            for other in (batch,) if self.arrays else (3 if batch != 3 else 1, batch):
                sample = self._sample(len(samples), other, size, integers)
                try:
                    return [*samples, sample], [*results, session.run(sample)]
                except RunFailed as failure:
                    failures.append(failure)
        raise RunFailed(f"{failures[0]}; if it needs other inputs, give --input-shape or --inputs")

    def _guesses(self) -> Iterator[tuple[int, tuple[int, int]]]:
        random = [spec for name, spec in self.inputs.items() if not (self.arrays and name in self.arrays[0])]
        is_open = any(isinstance(d, str) and d != _BATCH and d not in self.sizes for s in random for d in s.dims or ())
        for size in _SIZES if is_open else _SIZES[:1]:
            for integers in _INTEGER_RANGES if any(s.dtype.kind in "iu" for s in random) else _INTEGER_RANGES[:1]:
                if size == _SIZES[0] or self._bytes(3, size) <= limits.GENERATED_INPUT_BYTES // 16:
                    yield size, integers

    def _shape(self, spec: _Input, batch: int, size: int) -> tuple[int, ...]:
        sizes = self.sizes | {_BATCH: batch}
        return tuple(
            d if isinstance(d, int) else sizes.get(d, size) for d in ((_BATCH, "") if spec.dims is None else spec.dims)
        )

    def _bytes(self, batch: int, size: int) -> int:
        return sum(math.prod(self._shape(spec, batch, size)) * spec.dtype.itemsize for spec in self.inputs.values())

    def _sample(self, number: int, batch: int, size: int, integers: tuple[int, int]) -> Feeds:
        given = self.arrays[number % len(self.arrays)] if self.arrays else {}
        if (needed := self._bytes(batch, size) - sum(a.nbytes for a in given.values())) > limits.GENERATED_INPUT_BYTES:
            raise CouldNotVerify(
                f"random inputs would take {needed / limits.GIB:,.1f} GiB, and the limit is"
                f" {limits.GENERATED_INPUT_BYTES // limits.GIB} GiB; give smaller ones with --input-shape or --inputs"
            )
        rng = np.random.default_rng([self.seed, number])
        return {
            name: given[name]
            if name in given
            else _random(rng, spec.dtype, self._shape(spec, batch, size), integers, number)
            for name, spec in self.inputs.items()
        }


def _random(
    rng: np.random.Generator, dtype: np.dtype[Any], shape: tuple[int, ...], integers: tuple[int, int], number: int
) -> Array:
    if dtype.kind == "b":  # a single flag takes each value in turn, so that both branches of an If run
        return np.full(shape, number % 2 == 0) if math.prod(shape) == 1 else rng.random(shape, np.float32) < 0.5
    if dtype.kind == "O":
        return np.asarray(rng.integers(0, 10, shape)).astype(str).astype(object)
    if dtype.kind in "iu":
        is_image = dtype.itemsize == 1 and integers == _INTEGER_RANGES[0]
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if is_image else integers
        return np.asarray(rng.integers(low, high, shape, dtype))
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype, copy=False)


def _describe(value: ir.Value, facts: Facts) -> _Input:
    dtype, shape = facts.info(value)
    if not dtype:
        raise CouldNotVerify(f"the input '{value.name}' is not a tensor, and only tensors can be fed")
    if shape is None:
        return _Input(dtype.numpy(), None)
    dims: list[int | str] = []
    for axis, dim in enumerate(shape):
        name = str(value.shape[axis]) if value.shape is not None else ""
        shared = name if name.lower() not in ("", "?", "none", "-1", "0") else f"{value.name}\0{axis}"
        dims.append(dim if isinstance(dim, int) else shared if axis else _BATCH)
    return _Input(dtype.numpy(), tuple(dims))


def _by_name(items: list[tuple[str | None, Any]], inputs: dict[str, _Input], flag: str) -> list[tuple[str, Any]]:
    """Items without a name go to the inputs in order, if there is one for each."""
    known = ", ".join(f"'{name}'" for name in inputs) or "none"
    if any(name is None for name, _ in items) and len(items) != len(inputs):
        raise BadInput(f"{flag} must name the input that it means; the model has {known}")
    named = [
        (name or default, item) for (name, item), default in zip(items, [*inputs, *[""] * len(items)], strict=False)
    ]
    if stray := [name for name, _ in named if name not in inputs]:
        raise BadInput(f"{flag} names '{stray[0]}', but the model's inputs are {known}")
    if len(dict(named)) < len(named):
        raise BadInput(f"{flag} gives an input twice")
    return named


def _bind(name: str, spec: _Input, dims: Dims, sizes: dict[str, int]) -> _Input:
    """Fix an input's open sizes, and note them for the other inputs that share their names."""
    declared = spec.dims if spec.dims is not None else tuple(f"{name}\0{axis}" for axis in range(len(dims)))
    if len(dims) != len(declared) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(declared, dims, strict=True)
    ):
        wanted = ", ".join(str(d) if isinstance(d, int) else "?" for d in declared)
        raise BadInput(f"the shape {list(dims)} does not fit the input '{name}', which has [{wanted}]")
    bound = list(declared)
    for axis, (own, size) in enumerate(zip(declared, dims, strict=True)):
        if isinstance(own, str) and isinstance(size, int) and sizes.setdefault(own, size) != size:
            bound[axis] = size
    return spec._replace(dims=tuple(bound))


def _fit(name: str, spec: _Input, array: Array) -> list[Array]:
    """An array in the input's type, cut into batches where the model fixes their size."""
    is_text = spec.dtype.kind == "O"
    if not (
        array.dtype.kind in "OSU"
        if is_text
        else np.can_cast(array.dtype, spec.dtype, "same_kind") or _is_exact(array, spec.dtype)
    ):
        raise BadInput(f"--inputs has {array.dtype} for '{name}', which takes {'text' if is_text else spec.dtype}")
    array = (array.astype(str) if is_text else array).astype(spec.dtype, copy=False)
    if not spec.dims:
        return [array]
    array = array[None] if array.ndim == len(spec.dims) - 1 else array
    if isinstance(batch := spec.dims[0], int) and array.ndim and len(array) > batch:
        return [array[start : start + batch] for start in range(0, len(array) - batch + 1, batch)][:_MOST_SAMPLES]
    return [array]


def _is_exact(array: Array, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype.kind in "biuf" and bool((array.astype(dtype) == array).all())
