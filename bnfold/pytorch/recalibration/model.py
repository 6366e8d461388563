"""Running the model on a device, while looking at the input of each BatchNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from bnfold.errors import blaming
from bnfold.pytorch.recalibration.statistics import Layer
from bnfold.pytorch.signature import Signature, Tensors

Observer = Callable[[Layer, Tensor], object]

_ADVICE = "The data must be prepared as it was for training"


class _OwnFault(BaseException):
    """Carries an observer's exception out through the model's code, which is not to be blamed for it."""


class Model:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        norms = {name or "model": child for name, child in module.named_modules() if isinstance(child, _BatchNorm)}
        layers = (Layer(name, norm, device) for name, norm in norms.items())
        self._by_mean = {id(layer.running_mean): layer for layer in layers}  # layers that share statistics are one
        self.layers = {layer.name: layer for layer in self._by_mean.values()}
        self.device, self._signature = device, Signature(module)

    def run(self, batch: Tensors, observe: Observer) -> None:
        """Call `observe` with each BatchNorm and its input, just before the layer reads its statistics."""
        shapes = ", ".join(f"{list(tensor.shape)} of {tensor.dtype}" for tensor in batch.values())
        fault = f"the model does not run on a batch {shapes}"
        try:
            with blaming(fault, _ADVICE), _BatchNormWatch(self._by_mean, observe):
                # A copy, because a model may change its input in place.
                self._signature.call({name: tensor.to(self.device, copy=True) for name, tensor in batch.items()})
        except _OwnFault as carrier:
            raise carrier.args[0] from None


class _BatchNormWatch(TorchFunctionMode):
    """A hook on the layer would see too early, since subclasses often transpose or reshape their input first."""

    def __init__(self, by_mean: dict[int, Layer], observe: Observer) -> None:
        super().__init__()
        self._by_mean, self._observe = by_mean, observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = self._by_mean.get(id(args[1])) if func is functional.batch_norm else None
        # An input that does not fit the layer is left for torch to refuse.
        if layer and args[0].numel() and args[0].shape[1:2] == layer.running_mean.shape:
            try:
                self._observe(layer, args[0])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise _OwnFault(error) from error
        return func(*args, **kwargs or {})
