"""Calling a module with named tensors."""

import inspect
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bnfold.errors import BadInput

Tensors = dict[str, Tensor]


class Signature:
    """The parameters of a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        if isinstance(module, torch.jit.ScriptModule):
            optional = {a.name: a.has_default_value() for a in cast(Any, module.forward).schema.arguments[1:]}
            self.is_variadic = False
        else:
            parameters = inspect.signature(module.forward).parameters.values()
            named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            optional = {p.name: p.default is not p.empty for p in named}
            self.is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.parameters = list(optional)
        self.required = [name for name in optional if not optional[name]] or self.parameters[:1] or ["input"]

    def name(self, given: Sequence[str | None]) -> list[str]:
        """A name for each input. One that has none takes that of its parameter, or `input` if it is alone."""
        if len(given) < len(self.required) or (len(given) > len(self.parameters) and not self.is_variadic):
            raise BadInput(
                f"the model takes {len(self.required)} input(s) ({', '.join(self.required)}) and got {len(given)}: "
                "give --input-shape once for each"
            )
        free = iter([name for name in self.parameters if name not in given and name.isidentifier()])
        names = [name or (next(free, f"input_{i}") if len(given) > 1 else "input") for i, name in enumerate(given)]
        if len(set(names)) < len(names):
            raise BadInput(f"two inputs have the same name: {', '.join(names)}")
        return names

    def order(self, names: Sequence[str]) -> list[str]:
        """The inputs as `forward` takes them. Those named after no parameter fill the gaps, in the order given."""
        others = iter([name for name in names if name not in self.parameters])
        ordered = [name if name in names else next(others, None) for name in self.parameters]
        return [name for name in (*ordered, *others) if name]

    def call(self, inputs: Tensors) -> Any:
        names = self.order(list(inputs))
        if names != self.parameters[: len(names)] and set(names) <= set(self.parameters):
            return self.module(**inputs)  # an optional parameter is skipped
        return self.module(*(inputs[name] for name in names))


def as_input(values: Any) -> Tensor:
    """An array or tensor in the type that the module takes."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    tensor = torch.as_tensor(values).detach().resolve_conj().resolve_neg()
    return tensor.float() if tensor.is_floating_point() else tensor


def tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
