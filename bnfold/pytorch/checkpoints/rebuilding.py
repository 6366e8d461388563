"""Turning the placeholders of an untrusted checkpoint into the layers that they stand for.

The result can call nothing but known layers and a few tensor functions. It must hold no real class or bound method, and
have no way to look one up. That is why each `Source` vets its layers that call `getattr` with a saved name.
"""

import enum
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints.architecture import TRUST
from bnfold.pytorch.checkpoints.sources import registry
from bnfold.pytorch.checkpoints.unpickling import Placeholder, origin, placeholder_for

_DATA = (type(None), int, float, str, bytes, torch.Tensor, torch.Size, torch.dtype, torch.device)


def _layer_class(*_: object, **__: object) -> NoReturn:
    """Replaces a layer class that a model stores as an attribute, as ResNet does with `_norm_layer`."""
    raise BadInput(f"the saved module builds layers while it runs, which needs {TRUST}")


class Rebuilder:
    """`own_names` are the globals of the file that `--model` names."""

    def __init__(self, own_names: Mapping[str, object]) -> None:
        self._own_names = own_names
        # Each original with its result, by the original's id. Holding the original keeps its id from being used again.
        self._done: dict[int, tuple[object, Any]] = {}

    def rebuild(self, item: Any) -> Any:
        if isinstance(item, _DATA):
            return item
        if id(item) in self._done:
            return self._done[id(item)][1]
        if isinstance(item, dict):
            entries = self._note(item, OrderedDict() if isinstance(item, OrderedDict) else {})
            entries.update((self.rebuild(key), self.rebuild(value)) for key, value in dict.items(item))
            return entries
        if isinstance(item, list):
            (items := self._note(item, [])).extend(map(self.rebuild, item))
            return items
        if isinstance(item, tuple | set | frozenset):
            return self._note(item, type(item)(map(self.rebuild, item)))
        if isinstance(item, slice):
            return self._note(item, slice(*map(self.rebuild, (item.start, item.stop, item.step))))
        if isinstance(item, Placeholder):
            return self._instance(item)
        if not (name := origin(item)):
            return placeholder_for(type(item).__name__)  # one of the loader's own things, such as a storage
        return _layer_class if registry.layer(name, self._own_names) else registry.tensor_function(name) or item

    def _note(self, item: object, result: Any) -> Any:
        """Record a container before its contents are rebuilt, since they may refer back to it."""
        self._done[id(item)] = item, result
        return result

    def _instance(self, item: Placeholder) -> object:
        name = type(item).origin
        if name == "functools.partial" and self.rebuild(item.state[0]) is _layer_class:
            return _layer_class
        if name == "functools.partial" and (function := registry.tensor_function(origin(item.state[0]) or "")):
            return partial(function, *self.rebuild(item.state[1]), **self.rebuild(item.state[2]))
        kind: Any = registry.layer(name, self._own_names) or registry.helper(name)
        if isinstance(kind, enum.EnumType):
            return kind(self.rebuild(item.arguments[0]))  # with more arguments, the call would make a new class
        if kind and (state := _state_for(kind, item)) is not None:
            instance = self._note(item, object.__new__(kind))  # no constructor runs
            getattr(instance, "__setstate__", vars(instance).update)(self.rebuild(state))
            return instance
        self._note(item, item)
        item.arguments = self.rebuild(item.arguments)
        vars(item).update(self.rebuild(dict(vars(item))))
        return item


def _state_for(kind: type, item: Placeholder) -> dict[str, Any] | None:
    """The attributes to give an instance. None unless it was saved in the plain way, and they are safe."""
    saved = {} if item.state is None and not item.arguments else item.state
    state = registry.vetted(kind, dict(dict.items(saved))) if isinstance(saved, dict) else None
    return None if state is None or any(_replaces_a_method(kind, *entry) for entry in state.items()) else state


def _replaces_a_method(kind: type, key: object, value: object) -> bool:
    is_special = not isinstance(key, str) or key.startswith("__") or callable(getattr(kind, key, None))
    return is_special and callable(value)


def missing_code(module: nn.Module) -> list[str]:
    """The classes and functions that a module refers to and that were not loaded, outermost first."""
    missing: dict[str, None] = {}  # an ordered set
    seen: set[int] = set()
    queue: list[Any] = [module]
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        full_name = f"{type(item).__module__}.{type(item).__name__}"
        if name := origin(item):
            missing[name] = None
        elif isinstance(item, dict):
            queue += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset):
            queue += item
        elif isinstance(item, partial):
            queue += [item.func, item.args, item.keywords]
        elif isinstance(item, nn.Module | torch.Tensor) or registry.helper(full_name):
            queue.append(vars(item))
    return list(missing)
