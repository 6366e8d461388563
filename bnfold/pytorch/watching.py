"""Observing what a model does while it runs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

READS = (
    Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__array__,
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.equal, Tensor.allclose, torch.equal, torch.allclose,
)  # fmt: skip
# In a trace, these give tensors too.
_SHAPE_READS = (Tensor.shape.__get__, Tensor.size, Tensor.__len__, Tensor.numel, torch.numel)  # type: ignore[attr-defined]


class ValueWatch(TorchFunctionMode):
    """Notices when values are read out of tensors into Python, where no graph can follow them."""

    saw_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_read |= func in READS
        return func(*args, **kwargs or {})


class InputWatch(TorchFunctionMode):
    """Notices when values that depend on the inputs are read into Python. Those that depend on shapes do not count."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.saw_read = False
        self._dependent = WeakIdKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        sees_shape_only = func in _SHAPE_READS or name.startswith("new_") or name.endswith("_like")
        operands = args[:1] if name in ("to", "type_as", "expand_as", "view_as") else (args, kwargs)
        if not sees_shape_only and any(tensor in self._dependent for tensor in tensors_in(operands)):
            self.saw_read |= func in READS
            self._dependent.update(dict.fromkeys(tensors_in(args[0] if name == "__setitem__" else result)))
        return result


def tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


class BatchNormWatch(TorchFunctionMode):
    """Shows `observe` the input and the running mean of every normalisation, just before it happens.

    A hook on the layer would see too early, since subclasses often transpose or reshape their input first.
    """

    def __init__(self, observe: Callable[[Tensor, Tensor | None], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm:
            self._observe(*args[:2])
        return func(*args, **kwargs or {})
