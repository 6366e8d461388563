"""`--input-type`: the element type of an input."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from bnfold.errors import BadInput
from bnfold.pytorch.export.inputs import Input

TypesLike = str | Iterable[str] | Mapping[str, object]

_TYPES = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_NAMES = {str(dtype).removeprefix("torch."): dtype for dtype in _TYPES} | {"float": torch.float32, "long": torch.int64}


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
        by_name[name] = _typed(by_name[name], _parse(kind))
    return list(by_name.values())


def _parse(kind: object) -> torch.dtype:
    word = str(getattr(kind, "__name__", kind)).strip().lower().rpartition(".")[2]
    if word not in _NAMES:
        raise BadInput(f"--input-type takes {', '.join(_NAMES)}, not '{word}'")
    return _NAMES[word]


def _typed(item: Input, dtype: torch.dtype) -> Input:
    if item.example is None or not item.has_values:
        return replace(item, dtype=dtype, example=None)
    if not (example := item.example.to(dtype)).to(item.example.dtype).equal(item.example):
        raise BadInput(f"the example values of '{item.name}' do not fit its --input-type")
    return replace(item, dtype=dtype, example=example)
