"""Noticing when a model decides in Python on values of its input, which a trace would freeze."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bnfold.pytorch.signature import tensors_in

# These hand a tensor's values to Python, where no graph can follow them.
_VALUE_READS = (
    Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__array__,
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.equal, Tensor.allclose, torch.equal, torch.allclose,
)  # fmt: skip
# These read only a shape. A trace records them, so their results are tensors too.
_SHAPE_READS = (
    Tensor.shape.__get__, Tensor.size, Tensor.__len__, Tensor.numel, torch.numel, torch._shape_as_tensor,  # type: ignore[attr-defined]
)  # fmt: skip


class ValueReads(TorchFunctionMode):
    """Follows what depends on the values of `inputs`. What depends on their shapes alone does not count."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.happened = False
        self._dependent = WeakIdKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        sees_shape_only = func in _SHAPE_READS or name.startswith("new_") or name.endswith("_like")
        operands = args[:1] if name in ("to", "type_as", "expand_as", "view_as") else (args, kwargs)
        if not sees_shape_only and any(tensor in self._dependent for tensor in tensors_in(operands)):
            self.happened |= func in _VALUE_READS
            self._dependent.update(dict.fromkeys(tensors_in(args[0] if name == "__setitem__" else result)))
        return result
