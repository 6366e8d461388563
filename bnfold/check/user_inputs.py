"""Inputs as the model declares them, and their shapes and arrays as the user gives them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.errors import BadInput, CouldNotVerify, root_cause
from bnfold.graph.analysis import Analysis

Dims = tuple[int | str, ...]  # a string stands for a dynamic dimension
ShapesLike = str | Iterable[str] | Mapping[str, Sequence[int | str]] | Sequence[int | str]
ArraysLike = str | os.PathLike[str] | Mapping[str, Array] | Array | tuple[Array, ...] | None

_MOST_BATCHES = 8


@dataclass(frozen=True)
class UnnamedDim:
    """A dynamic dimension that the model gives no name."""

    input: str
    axis: int


BATCH = UnnamedDim("", 0)
_NAMELESS = ("", "?", "none", "-1")


@dataclass(frozen=True)
class Input:
    dtype: np.dtype[Any]
    dims: tuple[int | str | UnnamedDim, ...] | None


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
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    try:
        with file:
            stored = np.load(file, allow_pickle=False)
            arrays = {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except Exception as error:  # zipfile, three decompressors and the parser of headers each have errors of their own
        cause = "" if "pickle" in str(error) else f" ({root_cause(error)})"
        raise BadInput(f"{path} is not an .npz file of plain arrays, as numpy.savez writes{cause}") from None
    if stray := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise BadInput(f"{path} is not an .npz file of plain arrays: '{stray[0]}' in it is something else")
    if not arrays:
        raise BadInput(f"{path} holds no arrays")
    return arrays


def by_name(items: list[tuple[str | None, Any]], inputs: Mapping[str, object], flag: str) -> list[tuple[str, Any]]:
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


def bind(name: str, spec: Input, dims: Dims, sizes: dict[str | UnnamedDim, int]) -> Input:
    """Fix an input's dynamic dimensions, and note them for the other inputs that share their names."""
    declared = spec.dims if spec.dims is not None else tuple(UnnamedDim(name, axis) for axis in range(len(dims)))
    if len(dims) != len(declared) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(declared, dims, strict=True)
    ):
        wanted = ", ".join(str(d) if isinstance(d, int) else "?" for d in declared)
        raise BadInput(f"the shape {list(dims)} does not fit the input '{name}', which has [{wanted}]")
    bound = list(declared)
    for axis, (own, size) in enumerate(zip(declared, dims, strict=True)):
        if not isinstance(own, int) and isinstance(size, int) and sizes.setdefault(own, size) != size:
            bound[axis] = size
    return replace(spec, dims=tuple(bound))


def _fit(name: str, spec: Input, array: Array) -> list[Array]:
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
    if isinstance(batch := spec.dims[0], int) and array.ndim and len(array) > batch > 0:
        return [array[start : start + batch] for start in range(0, len(array) - batch + 1, batch)][:_MOST_BATCHES]
    return [array]


def _is_exact(array: Array, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype.kind in "biuf" and bool((array.astype(dtype) == array).all())


def _by_key(arrays: ArraysLike) -> Mapping[str, Array]:
    """Arrays without names get the keys that `numpy.savez` would give them."""
    if arrays is None or isinstance(arrays, Mapping):
        return arrays or {}
    if isinstance(arrays, str | os.PathLike):
        return read_arrays(arrays)
    items = arrays if isinstance(arrays, tuple | list) else [arrays]
    if not all(hasattr(item, "__array__") for item in items):
        raise BadInput("inputs takes a path, an array, a tuple of arrays, or a dictionary of arrays by name")
    return {f"arr_{index}": item for index, item in enumerate(items)}


def batches_for(inputs: dict[str, Input], arrays: ArraysLike) -> dict[str, list[Array]]:
    """For each input that has an array, its batches."""
    given = _by_key(arrays)
    if inputs.keys() <= given.keys():  # whatever else is there, such as labels, is not meant for the model
        given = {name: given[name] for name in inputs}
    keyed = [(None if re.fullmatch(r"(arr_\d+)?", k) and k not in inputs else k, a) for k, a in given.items()]
    return {name: _fit(name, inputs[name], np.asarray(array)) for name, array in by_name(keyed, inputs, "--inputs")}


def describe(values: Mapping[str, ir.Value], analysis: Analysis) -> dict[str, Input]:
    """A dynamic first dimension is the batch, unless its name appears on a later axis too."""
    inner_names = {str(dim) for value in values.values() for dim in list(value.shape or ())[1:]}
    return {name: _describe(value, analysis, inner_names) for name, value in values.items()}


def _describe(value: ir.Value, analysis: Analysis, inner_names: set[str]) -> Input:
    dtype, shape = analysis.info(value)
    if not dtype:
        raise CouldNotVerify(f"the input '{value.name}' is not a tensor, and only tensors can be fed")
    dims: list[int | str | UnnamedDim] = []
    for axis, dim in enumerate(shape or ()):
        name = str(value.shape[axis]) if value.shape is not None else ""
        if name == "0":  # onnxruntime accepts only an empty tensor here, such as a cache with nothing in it yet
            dims.append(0)
            continue
        is_named = name.lower() not in _NAMELESS and (axis or name in inner_names)
        unnamed = UnnamedDim(str(value.name), axis) if axis else BATCH
        if re.fullmatch("batch(_?size)?", name.lower()):  # on any axis, as in a recurrent state
            is_named, unnamed = False, BATCH
        dims.append(dim if isinstance(dim, int) else name if is_named else unnamed)
    return Input(dtype.numpy(), None if shape is None else tuple(dims))


def with_rank(name: str, spec: Input) -> Input:
    return replace(spec, dims=(BATCH, UnnamedDim(name, 1))) if spec.dims is None else spec
