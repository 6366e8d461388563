"""The names, shapes and types of a model's inputs: from the user, or else from the checkpoint."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from bnfold.check.user_inputs import ShapesLike, parse_shapes, read_arrays
from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.signature import Signature, as_input
from bnfold.reports import Shape

InputsLike = str | os.PathLike[str] | Mapping[str, Any] | Tensor | NDArray[Any] | tuple[Tensor | NDArray[Any], ...]
TypesLike = str | Iterable[str] | Mapping[str, object]

NO_SHAPE = "the checkpoint does not say what shape its input has: add --input-shape, as in 1,3,224,224"

_IMAGE_AXES = ("batch", "channels", "height", "width")
_TYPES = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_TYPE_NAMES = {str(dtype).removeprefix("torch."): dtype for dtype in _TYPES}
_TYPE_NAMES |= {"float": torch.float32, "long": torch.int64}


@dataclass(frozen=True)
class Input:
    """A string in `shape` names a dynamic dimension. `example` gives valid values for integers."""

    name: str
    shape: Shape
    example: Tensor | None = None
    dtype: torch.dtype | None = None  # None if unknown
    is_realistic: bool = False  # whether a float example has real values, and not only the right shape
    usual_sizes: tuple[int, ...] = ()  # a shape that the model is known to take

    @property
    def uses_example(self) -> bool:
        """Whether samples are drawn from the example's values, because random ones may be invalid."""
        return self.example is not None and (self.is_realistic or not self.example.is_floating_point())


def describe(checkpoint: Checkpoint, shapes: ShapesLike, inputs: InputsLike | None, fallback: object) -> list[Input]:
    """The model's inputs, in the order of its parameters. `fallback` is a batch of data, if there is one."""
    first, *others = _given_or_stored(checkpoint, shapes, inputs, fallback)
    if not first.uses_example and (values := checkpoint.conventions.input_values) is not None:
        first = replace(first, example=values, dtype=values.dtype, is_realistic=True)
    return [first, *others]


def _given_or_stored(
    checkpoint: Checkpoint, shapes: ShapesLike, inputs: InputsLike | None, fallback: object
) -> list[Input]:
    signature = Signature(checkpoint.module)
    named = partial(_named, signature=signature, first_name=checkpoint.conventions.input_name)
    given = [Input(name or "", shape) for name, shape in parse_shapes(shapes)]
    if inputs is not None:
        arrays = read_arrays(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        known = [replace(item, is_realistic=True) for item in _from_example(arrays)]
    else:
        known = _from_example(fallback) or _stored_in(checkpoint)
    if not given and not known:
        several = f", once for each of {', '.join(signature.required)}" if len(signature.required) > 1 else ""
        raise BadInput(NO_SHAPE + several)
    if not given:
        return named(known)
    given = named(given)
    if len(known) == len(given):
        return [_with_example(*pair) for pair in zip(given, named(known), strict=True)]
    if inputs is not None:
        raise BadInput(f"--inputs has {len(known)} arrays, but --input-shape is given {len(given)} time(s)")
    return given


def with_dynamic_batch(inputs: list[Input]) -> list[Input]:
    """The first input starts with the batch, and so does any other whose first dimension has the same size."""
    first = inputs[0].shape[:1]
    if not first or isinstance(first[0], str):
        return inputs
    return [_with_named_batch(item) if item.shape[:1] == first else item for item in inputs]


def _with_named_batch(item: Input) -> Input:
    is_fixed = all(isinstance(size, int) for size in item.shape)
    sizes = tuple(map(int, item.shape)) if is_fixed else item.usual_sizes
    return replace(item, shape=("batch", *item.shape[1:]), usual_sizes=sizes)


def _named(inputs: list[Input], signature: Signature, first_name: str) -> list[Input]:
    given = [item.name for item in inputs]
    names = signature.name(given if first_name in given else [given[0] or first_name, *given[1:]])
    by_name = {
        name: replace(item, name=name, shape=_with_symbols(item.shape, name, is_alone=len(inputs) == 1))
        for name, item in zip(names, inputs, strict=True)
    }
    return [by_name[name] for name in signature.order(names)]


def _with_symbols(shape: Shape, name: str, is_alone: bool) -> Shape:
    """Name each anonymous dynamic dimension. The names differ, since equal names would mean equal sizes."""
    symbols = _IMAGE_AXES if len(shape) == 4 and is_alone else ["batch", *(f"{name}_{n}" for n in range(1, len(shape)))]
    is_nameless = [isinstance(size, str) and (not size.isidentifier() or size == "None") for size in shape]
    return tuple(word if nameless else size for size, word, nameless in zip(shape, symbols, is_nameless, strict=False))


def _with_example(given: Input, known: Input) -> Input:
    assert known.example is not None
    sizes = known.example.shape
    if len(sizes) == len(given.shape) and all(
        isinstance(a, str) or a == b for a, b in zip(given.shape[1:], sizes[1:], strict=True)
    ):
        return replace(known, name=given.name, shape=given.shape)
    if known.is_realistic:
        raise BadInput(f"'{given.name}' has the shape {list(sizes)} in --inputs, which --input-shape contradicts")
    return replace(given, example=known.example, dtype=known.dtype)


def _from_example(example: Any) -> list[Input]:
    if example is None:
        return []
    if isinstance(example, Mapping):
        # np.savez calls the arrays that it is given without names arr_0, arr_1 and so on.
        pairs = [("" if name.startswith("arr_") else name, values) for name, values in example.items()]
    else:
        pairs = [("", values) for values in (example if isinstance(example, list | tuple) else [example])]
    with blaming("the example inputs are not all arrays of numbers"):
        tensors = [(name, as_input(values).cpu()) for name, values in pairs]
    return [Input(name, tuple(t.shape), t, t.dtype, usual_sizes=tuple(t.shape)) for name, t in tensors]


def _stored_in(checkpoint: Checkpoint) -> list[Input]:
    module: Any = checkpoint.module
    if program := checkpoint.program:
        user_inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        symbols: dict[str, str] = {}
        return [_from_symbolic(node.meta["val"], symbols) for node in user_inputs]
    if isinstance(module, torch.jit.ScriptModule):
        types: list[Any] = [value.type() for value in list(module.graph.inputs())[1:]]
        if all(kind.kind() == "TensorType" and kind.sizes() for kind in types):  # it was traced
            return _from_example([torch.zeros(kind.sizes(), dtype=kind.dtype()) for kind in types])
        return []
    return _from_example(checkpoint.conventions.example)


def _from_symbolic(value: Any, symbols: dict[str, str]) -> Input:
    """`symbols` collects a readable name for each of the program's symbols, such as s27."""
    shape = tuple(
        size if isinstance(size, int) else symbols.setdefault(str(size), f"size_{len(symbols)}" if axis else "batch")
        for axis, size in enumerate(value.shape)
    )
    sizes = tuple(size if isinstance(size, int) else size.node.hint or 2 for size in value.shape)
    return Input("", shape, torch.zeros(sizes, dtype=value.dtype), value.dtype, usual_sizes=sizes)


def with_types(inputs: list[Input], types: TypesLike) -> list[Input]:
    """Each type is `NAME:TYPE`, or without names there is one for each input."""
    if isinstance(types, Mapping):
        pairs = list(types.items())
    else:
        pairs = [re.split("[:=]", f":{text}")[-2:] for text in ([types] if isinstance(types, str) else types)]  # type: ignore[misc]
    by_name = {item.name: item for item in inputs}
    for place, (name, kind) in enumerate(pairs):
        name = name.strip() or (inputs[place].name if len(pairs) == len(inputs) else "")
        if name not in by_name:
            raise BadInput(f"--input-type must name one of the inputs, {', '.join(by_name)}, as in NAME:int64")
        by_name[name] = _typed(by_name[name], _parse_type(kind))
    return list(by_name.values())


def _parse_type(kind: object) -> torch.dtype:
    word = str(getattr(kind, "__name__", kind)).strip().lower().rpartition(".")[2]
    if word not in _TYPE_NAMES:
        raise BadInput(f"--input-type takes {', '.join(_TYPE_NAMES)}, not '{word}'")
    return _TYPE_NAMES[word]


def _typed(item: Input, dtype: torch.dtype) -> Input:
    if item.example is None or not item.uses_example:
        return replace(item, dtype=dtype, example=None)
    if not (example := item.example.to(dtype)).to(item.example.dtype).equal(item.example):
        raise BadInput(f"the example values of '{item.name}' do not fit its --input-type")
    return replace(item, dtype=dtype, example=example)
