"""Running the user's model so that it pauses in front of each BatchNorm."""

from collections.abc import Container, Generator
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.recalibration.activations import Activations
from bnfold.pytorch.recalibration.statistics import Layer, Moments
from bnfold.pytorch.signature import Signature, Tensors

Run = Generator[tuple[str, Moments], None, None]

_ADVICE = "The data must be prepared as it was for training"


class Model:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        norms = {name or "model": child for name, child in module.named_modules() if isinstance(child, _BatchNorm)}
        layers = (Layer(name, norm, device) for name, norm in norms.items())
        self._by_mean = {id(layer.running_mean): layer for layer in layers}  # layers that share statistics are one
        self.layers = {layer.name: layer for layer in self._by_mean.values()}
        self.module, self.device = module, device
        tensors = (*module.parameters(), *module.buffers())
        self.weights = {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}

    def run(self, batch: Tensors, skipped: Container[str] = (), activations: Activations | None = None) -> Run:
        """Yield the name of each BatchNorm and the moments of its input, just before the layer reads its statistics.

        A run that is given `activations` may take turns with others. The model's code runs in a greenlet, which is
        what lets it pause at any depth of calls.
        """
        module = _replica(self.module, {}) if activations else self.module
        forward = greenlet(lambda: self._forward(module, batch, _Pausing(self._by_mean, skipped, activations)))
        try:
            while arrival := forward.switch():
                batch = {}  # the model has its own copy now
                yield arrival[0], Moments.of(arrival[1])
        except torch.OutOfMemoryError:
            raise BadInput(f"out of memory on {self.device}: use smaller batches") from None
        finally:
            forward.throw()

    def _forward(self, module: nn.Module, batch: Tensors, mode: TorchFunctionMode) -> None:
        shapes = ", ".join(f"{list(tensor.shape)} of {tensor.dtype}" for tensor in batch.values())
        with blaming(f"the model does not run on a batch {shapes}", _ADVICE), mode:
            # A copy, because a model may change its input in place.
            batch = {name: tensor.to(self.device, copy=True) for name, tensor in batch.items()}
            Signature(module).call(batch)


class _Pausing(TorchFunctionMode):
    """Pauses at `batch_norm` itself. A forward hook comes too early: subclasses often reshape their input first."""

    def __init__(self, by_mean: dict[int, Layer], skipped: Container[str], activations: Activations | None) -> None:
        super().__init__()
        self._by_mean, self._skipped, self._activations = by_mean, skipped, activations
        self._caller: Any = getcurrent().parent

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = self._by_mean.get(id(args[1])) if func is functional.batch_norm else None
        if layer and layer.name not in self._skipped and _fits(args[0], layer):
            self._caller.switch((layer.name, args[0]))
        result = func(*args, **kwargs or {})
        if self._activations:
            self._activations.track((args, kwargs), result)
        return result


def _fits(values: Tensor, layer: Layer) -> bool:
    """An input with the wrong number of channels is left for torch to refuse."""
    return values.numel() > 0 and values.shape[1:2] == layer.running_mean.shape


def _replica(module: Any, replicas: dict[int, Any]) -> Any:
    """A copy that shares the weights but has its own attributes, since `forward` may keep a tensor in `self`."""
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    if id(module) not in replicas:
        replica = replicas[id(module)] = object.__new__(type(module))
        vars(replica).update(vars(module))
        vars(replica)["_modules"] = {name: _replica(child, replicas) for name, child in module._modules.items()}
    return replicas[id(module)]
