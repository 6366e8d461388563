"""Reading a pickle without running its code.

A pickle acts only through the classes and functions that it names, so it is never handed a real one. For tensors and
containers it gets a sealed maker, and for everything else, known layers too, an inert placeholder. Only when the
pickle has ended, and can no longer call or change anything, does `rebuilding` turn placeholders into layers.

`torch.load(weights_only=True)` is not enough here. It rejects the dict subclasses and newer protocols that real
checkpoints have, and lets a file call the constructor of any allowed class, some of which download or compile.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints.architecture import TRUST
from bnfold.pytorch.checkpoints.sources import registry

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# These could not run either, but only a malicious checkpoint names them, so the user is told.
_ALARMING = ("os", "posix", "nt", "sys", "subprocess", "builtins.eval", "builtins.exec", "builtins.__import__")
_LAZY_VIEWS = {"neg": torch._neg_view, "conj": torch.conj}


class Placeholder(nn.Module):
    """An object whose class was not loaded. It keeps its attributes and items, since weights may be among them."""

    __slots__ = ("arguments", "state")  # so that no saved attribute can take their place
    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: object, **_: object) -> Self:
        self = super().__new__(cls)
        nn.Module.__init__(self)
        self.arguments, self.state = arguments, None
        return self

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state
        if isinstance(state, dict):
            vars(self).update(state)

    def __setitem__(self, key: object, value: object) -> None:
        vars(self)[str(key)] = value

    def extend(self, items: Iterable[object]) -> None:
        pass

    def __call__(self, *_: object, **__: object) -> None:
        """Ignore the call, which a pickle may make on any object that it has built."""


def origin(item: object) -> str | None:
    """The full name of the class or function that a placeholder stands for. None for anything else."""
    kind = item if isinstance(item, type) else type(item)
    return kind.origin if issubclass(kind, Placeholder) else None


def placeholder_for(name: str) -> type[Placeholder]:
    return type("Placeholder", (Placeholder,), {"origin": name})


class _Sealed:
    def __setstate__(self, state: object) -> None:
        """A pickle that sets attributes on the class itself calls this without `self`, and so fails."""


def _maker(make: Callable[..., object]) -> type:
    """Wrap a function in a class, which some pickle opcodes require. Calling the class only calls `make`."""
    return type("Maker", (_Sealed,), {"__new__": lambda _, *args, **kwargs: make(*args, **kwargs)})


def _exactly(kind: type, value: Any) -> Any:
    """Require an exact type. On any other object torch would call `__torch_function__`, passing a real function."""
    if type(value) is not kind:
        raise pickle.UnpicklingError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def _tensor(storage: Any, offset: int, size: Any, stride: Any, dtype: Any = None, flags: Any = None) -> torch.Tensor:
    """`flags` mark a lazy view: torch saves its storage as it is, and notes that it is to be negated or conjugated."""
    layout = [[_exactly(int, number) for number in numbers] for numbers in (size, stride)]
    empty = torch.empty(0, dtype=_exactly(torch.dtype, dtype or storage.dtype))
    tensor = empty.set_(_exactly(torch.UntypedStorage, storage._untyped_storage), _exactly(int, offset), *layout)
    for flag, is_set in _exactly(dict, flags or {}).items():
        if flag not in _LAZY_VIEWS:
            raise BadInput(f"a tensor in the checkpoint has the unknown flag '{flag}': add {TRUST}")
        tensor = _LAZY_VIEWS[flag](tensor) if is_set else tensor
    return tensor


def _tensor_v2(storage: Any, offset: int, size: Any, stride: Any, _grad: Any, _hooks: Any, flags: Any = None) -> Any:
    return _tensor(storage, offset, size, stride, None, flags)


def _tensor_v3(
    storage: Any, offset: int, size: Any, stride: Any, _grad: Any, _hooks: Any, *dtype_and_flags: Any
) -> Any:
    return _tensor(storage, offset, size, stride, *dtype_and_flags)


def _subclassed(rebuild: Any, subclass: object, arguments: Any, _attributes: object) -> Any:
    """A subclass can change what its tensor computes, so it is noted for `missing_code` to find."""
    tensor = rebuild(*arguments)
    if torch.is_tensor(tensor) and origin(subclass) != "torch.Tensor":
        vars(tensor)["saved_class"] = subclass
    return tensor


def _parameter(
    tensor: torch.Tensor, requires_grad: bool = True, _hooks: Any = None, _state: Any = None
) -> nn.Parameter:
    return nn.Parameter(_exactly(torch.Tensor, tensor), bool(requires_grad))


def _cast(tensor: torch.Tensor, dtype: torch.dtype, _device: object = None, _requires_grad: object = False) -> Any:
    return _exactly(torch.Tensor, tensor).to(_exactly(torch.dtype, dtype))


def _numpy_number(dtype: Placeholder, data: bytes) -> object:
    kind = np.dtype(str(dtype.arguments[0]))
    return np.frombuffer(data, kind)[0].item() if kind.kind in "biuf" else dtype


# Each returns plain data, or what the pickle had already. A tensor's backward hooks and attributes are left behind.
# A maker must fail on an argument that it does not know, since the export's check cannot see what loading has lost.
_MAKERS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _cast,
    "torch._tensor._rebuild_from_type_v2": _subclassed,
    "torch.nn.parameter.Parameter": _parameter,
    "torch.Size": torch.Size,
    "torch.device": lambda *_: torch.device("cpu"),
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.slice": slice,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "copyreg._reconstructor": lambda maker, *_: maker(),
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "numpy.core.multiarray.scalar": _numpy_number,
    "numpy._core.multiarray.scalar": _numpy_number,
}


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        module = _PYTHON_2_MODULES.get(module, module)
        if module in _ALARMING or f"{module}.{name}" in _ALARMING:
            raise BadInput(f"the checkpoint tries to run {module}.{name}. If you expect that, add {TRUST}")
        if make := _MAKERS.get(f"{module}.{name}"):
            return _maker(make)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if name == "UntypedStorage":
            return SimpleNamespace(dtype=torch.uint8)  # all that torch.load asks of it
        return placeholder_for(f"{module}.{name}")

    def load(self) -> object:
        # The older format can come with a class's source, which torch may write to a file of the pickle's choice.
        if load_stored := getattr(self, "persistent_load", None):
            self.persistent_load = lambda key: key[1] if key[0] in ("module", b"module") else load_stored(key)  # type: ignore[method-assign]
        return super().load()


def _trusting(own_names: Mapping[str, object]) -> type[pickle.Unpickler]:
    class Trusting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            full_name = f"{module}.{name}"
            if known := registry.layer(full_name, own_names):
                return known
            if module == "__main__" and name in own_names:
                return own_names[name]
            registry.import_quietly(module)
            with suppress(ImportError, AttributeError):
                return super().find_class(module, name)
            return placeholder_for(full_name)

    return Trusting


def pickle_module(trust: bool, own_names: Mapping[str, object]) -> Any:
    """A stand-in for the `pickle` module, for torch's loaders."""
    unpickler = _trusting(own_names) if trust else _Inert

    def load(file: IO[bytes], **options: Any) -> object:
        return unpickler(file, **options).load()

    return SimpleNamespace(__name__="pickle", Unpickler=unpickler, load=load)
