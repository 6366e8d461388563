"""Reading a pickle without running its code.

A pickle acts only through the classes and functions that it names, so it is never handed a real one. For tensors,
containers and known layers it gets a sealed maker, and for anything else an inert placeholder.

`torch.load(weights_only=True)` is not enough here. It rejects the dict subclasses and newer protocols that real
checkpoints have, and lets a file call the constructor of any allowed class, some of which download or compile.
"""

import codecs
import enum
import importlib
import inspect
import pickle
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import nn

from bnfold.errors import BadInput

TRUST = "--trust, which lets the file run any code"

_LAYER_PACKAGES = (
    "torch.nn.modules", "torch.nn.utils.prune", "torch.nn.utils.spectral_norm", "torch.nn.utils.weight_norm",
    "torchvision.models", "torchvision.ops", "timm.layers", "timm.models",
)  # fmt: skip
_TENSOR_FUNCTION_MODULES = ("torch.nn.functional", "torch._C._nn", "torchvision.ops.boxes", "timm.layers.activations")
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# These would be inert like any other name. But no honest checkpoint has them, and the user should know.
_ALARMING = ("os", "posix", "nt", "sys", "subprocess", "builtins.eval", "builtins.exec", "builtins.__import__")


class Placeholder(nn.Module):
    """An object whose class was not loaded. It keeps its attributes and items, since weights may be among them."""

    origin: ClassVar[str]
    arguments: tuple[object, ...]
    was_module = False

    def __new__(cls, *arguments: object, **_: object) -> Self:
        self = super().__new__(cls)
        nn.Module.__init__(self)
        self.arguments = arguments
        return self

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state, was_module="_modules" in state)

    def __setitem__(self, key: object, value: object) -> None:
        vars(self)[str(key)] = value

    def extend(self, items: Iterable[object]) -> None:
        pass

    def forward(self, *_: object) -> None:
        """A pickle can call what it has built."""


class _Sealed:
    def __setstate__(self, state: object) -> None:
        """A pickle that tries to change the class itself calls this unbound, and fails."""


def _maker(make: Callable[..., object]) -> type:
    """A class, as pickle needs one, whose only power is to return what `make` does."""
    return type("Maker", (_Sealed,), {"__new__": lambda _, *args, **kwargs: make(*args, **kwargs)})


def _numpy_number(dtype: Placeholder, data: bytes) -> object:
    kind = np.dtype(str(dtype.arguments[0]))
    return np.frombuffer(data, kind)[0] if kind.kind in "biuf" else dtype


_TENSORS = ("tensor", "tensor_v2", "tensor_v3", "parameter", "parameter_with_state")
_DATA: dict[str, Callable[..., object]] = {
    **{f"torch._utils._rebuild_{kind}": getattr(torch._utils, f"_rebuild_{kind}") for kind in _TENSORS},
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, slice, complex, list, dict, tuple)},
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _subclass, arguments, _state: rebuild(*arguments),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, dtype, *_: tensor.to(dtype),
    "torch.nn.parameter.Parameter": nn.Parameter,
    "torch.Size": torch.Size,
    "torch.device": lambda *_: torch.device("cpu"),
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
    "functools.partial": partial,
    "copyreg._reconstructor": lambda maker, *_: maker(),
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
    "numpy.core.multiarray.scalar": _numpy_number,
    "numpy._core.multiarray.scalar": _numpy_number,
}


def _library_object(module: str, name: str) -> object:
    """The class or tensor function of that name in a known library. Only the library as a whole is imported."""
    has_layers = any(f"{module}.".startswith(f"{package}.") for package in _LAYER_PACKAGES)
    has_functions = module in _TENSOR_FUNCTION_MODULES
    if has_layers or has_functions:
        with suppress(ImportError):
            importlib.import_module(module.partition(".")[0])
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_allowed = (has_layers and inspect.isclass(found)) or (has_functions and inspect.isroutine(found))
    return found if is_allowed and found.__module__ == module else None


def _harmless(module: str, name: str, own_class: type | None) -> object:
    if module in _ALARMING or f"{module}.{name}" in _ALARMING:
        raise BadInput(f"the checkpoint tries to run {module}.{name}. If you expect that, add {TRUST}")
    if make := _DATA.get(f"{module}.{name}"):
        return _maker(make)
    if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
        return dtype
    if name == "UntypedStorage":
        return SimpleNamespace(dtype=torch.uint8)  # all that torch.load asks of it
    found: Any = own_class or _library_object(module, name)
    if isinstance(found, enum.EnumType):  # with more arguments, the call would make a new class
        return _maker(lambda value: found(value))
    if inspect.isroutine(found):
        return _maker(found)
    if found and not issubclass(found, torch.fx.GraphModule):  # those hold source code
        return _maker(lambda *_, **__: found.__new__(found))  # no constructor runs
    return None


def pickle_module(trust: bool, own_names: Mapping[str, object]) -> Any:
    """A stand-in for the `pickle` module, for `torch.load`.

    The layers among `own_names` are matched by name alone, since a training script saves them as part of `__main__`.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            own = own_names.get(name)
            is_own = inspect.isclass(own) and issubclass(own, nn.Module) and not _library_object(module, name)
            found = None
            if trust:
                with suppress(ImportError, AttributeError):
                    found = own if is_own or (own and module == "__main__") else super().find_class(module, name)
            else:
                found = _harmless(_PYTHON_2_MODULES.get(module, module), name, cast(type, own) if is_own else None)
            return type("Placeholder", (Placeholder,), {"origin": f"{module}.{name}"}) if found is None else found

        def load(self) -> object:
            # The older format can come with a class's source, which torch may write to a file of the pickle's choice.
            if load_stored := getattr(self, "persistent_load", None):
                self.persistent_load = lambda key: key[1] if key[0] in ("module", b"module") else load_stored(key)  # type: ignore[method-assign]
            return super().load()

    def load(file: IO[bytes], **options: Any) -> object:
        return Unpickler(file, **options).load()

    return SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=load)


def missing_code(module: nn.Module) -> list[str]:
    """The classes and functions that a module refers to and that were not loaded, outermost first."""
    missing: dict[str, None] = {}
    seen: set[int] = set()
    queue: list[Any] = [module]
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Placeholder) or (inspect.isclass(item) and issubclass(item, Placeholder)):
            missing[item.origin] = None
        elif isinstance(item, dict):
            queue += item.values()
        elif isinstance(item, list | tuple | set | frozenset):
            queue += item
        elif isinstance(item, partial):
            queue += [item.func, item.args, item.keywords]
        elif isinstance(item, nn.Module) or type(item).__module__.startswith(_LAYER_PACKAGES):
            queue.append(getattr(item, "__dict__", None))
    return list(missing)
