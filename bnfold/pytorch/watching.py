"""Observing what a model does while it runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

READS = (
    Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__array__,
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.equal, Tensor.allclose, torch.equal, torch.allclose,
)  # fmt: skip


class ValueWatch(TorchFunctionMode):
    """Notices when values are read out of tensors into Python, where no graph can follow them."""

    saw_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_read |= func in READS
        return func(*args, **kwargs or {})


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
