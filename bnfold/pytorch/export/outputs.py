"""Naming the tensors that a module returns, and choosing among them."""

import dataclasses
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from bnfold.errors import BadInput
from bnfold.pytorch.signature import Tensors

OutputsLike = str | Iterable[str] | Mapping[str, str]


class Outputs:
    """`wanted` holds `NAME` or `NAME=NEW`, where a position will do for a name. Without any, all are kept."""

    def __init__(self, wanted: OutputsLike, usual_names: tuple[str, ...]) -> None:
        if isinstance(wanted, Mapping):
            wanted = [f"{old}={new}" for old, new in wanted.items()]
        texts = [wanted] if isinstance(wanted, str) else map(str, wanted)
        parts = (word.partition("=") for text in texts for word in text.split(",") if word.strip())
        self._wanted = [(old.strip(), new.strip()) for old, _, new in parts]
        self._usual_names = usual_names

    def places(self, result: object, inputs: Container[str]) -> dict[str, int]:
        """For each output of the file, its place among the tensors of `result`."""
        own = list(named_tensors(result))
        names = [*self._usual_names[: len(own)], *own[len(self._usual_names) :]]
        names = [f"{name}_out" if name in inputs else name for name in names]  # inputs and outputs share a namespace
        if not self._wanted:
            return {name: place for place, name in enumerate(names)}
        known = {str(place): place for place in range(len(names))} | {name: n for n, name in enumerate(names)}
        places: dict[str, int] = {}
        for old, new in self._wanted:
            if old not in known:
                raise BadInput(f"--outputs names '{old}', but the model has {', '.join(names)}. To rename, use OLD=NEW")
            if (name := new or names[known[old]]) in places or name in inputs or known[old] in places.values():
                raise BadInput(f"--outputs would give an output twice, or two tensors the name '{name}'")
            places[name] = known[old]
        return places


def named_tensors(result: object) -> Tensors:
    """The tensors in a result, named by their keys and fields, or else `output`, `output_0` and so on."""
    outputs: Tensors = {}
    for path, tensor in _leaves(result, ()):
        name = "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        outputs[name if name not in outputs else f"{name}_{len(outputs)}"] = tensor
    return outputs


def _leaves(result: Any, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], Tensor]]:
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif dataclasses.is_dataclass(result):
        result = vars(result)
    if isinstance(result, Tensor):
        yield path, result
    elif isinstance(result, Mapping):
        for key, value in result.items():
            yield from _leaves(value, (*path, int(key) if str(key).isdecimal() else key))
    elif isinstance(result, list | tuple):
        for index, value in enumerate(result):
            yield from _leaves(value, (*path, index) if len(result) > 1 else path)
