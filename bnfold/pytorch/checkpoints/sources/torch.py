"""PyTorch's own layers, the hooks that compute a layer's weight, and torchvision's networks."""

import inspect
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bnfold.errors import blaming
from bnfold.pytorch.checkpoints.architecture import Architecture, Arguments
from bnfold.pytorch.checkpoints.sources.source import Source, State

_PRUNING = "PruningContainer Identity RandomUnstructured L1Unstructured RandomStructured LnStructured CustomFromMask"
_ACTIVATIONS = "celu elu glu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu sigmoid silu softmax tanh"
# These call getattr or setattr with the names that are stored in these attributes.
_NAME_HOLDERS = {
    nn.RNNBase: ("_flat_weights_names", "_all_weights"),
    BasePruningMethod: ("_tensor_name",),
    SpectralNorm: ("name",),
    WeightNorm: ("name",),
}
_DETECTION = "BalancedPositiveNegativeSampler BoxCoder BoxLinearCoder Matcher SSDMatcher"


class Torch(Source):
    name = "torch"
    layers = ("torch.nn.modules",)
    helpers = (
        *(f"torch.nn.utils.prune.{name}" for name in _PRUNING.split()),
        "torch.nn.utils.spectral_norm.SpectralNorm",
        "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
        "torch.nn.utils.weight_norm.WeightNorm",
    )
    functions = (
        *(f"torch.nn.functional.{name}" for name in _ACTIVATIONS.split()),
        "torch._C._nn.gelu",
        "torch._C._nn.softplus",
    )

    def vetted(self, kind: type, state: State) -> State | None:
        # A GraphModule holds source code. A ParameterDict returns any attribute by name, even __class__.
        if issubclass(kind, torch.fx.GraphModule | nn.ParameterDict) or "all_weights" in state:
            return None
        holders = (key for holder, keys in _NAME_HOLDERS.items() if issubclass(kind, holder) for key in keys)
        names = {key: _weight_names(state.get(key)) for key in holders}
        if not all(names.values()):
            return None
        return {key: value for key, value in state.items() if key != "_load_state_dict_pre_hooks"} | names


def _weight_names(names: object) -> Any:
    """The names, frozen into tuples, if they all look like those of weights. Otherwise None."""
    if isinstance(names, list | tuple):
        return inner if all(inner := tuple(map(_weight_names, names))) else None
    return names if isinstance(names, str) and re.fullmatch(r"([a-z]\w*_)?(weight|bias)(_\w+)?", names) else None


class Torchvision(Source):
    name = "torchvision"
    layers = ("torchvision.models", "torchvision.ops")
    helpers = (
        *(f"torchvision.models.detection._utils.{name}" for name in _DETECTION.split()),
        "torchvision.ops.poolers.LevelMapper",
    )
    functions = ("torchvision.ops.boxes.box_iou",)

    def named(self, name: str, folder: Path | None, arguments: Arguments) -> Architecture | None:
        if "." in name:
            return None
        with blaming("cannot use torchvision", "torchvision.models.list_models() gives its names"):
            build = self.library().models.get_model_builder(name)
        # Detectors and segmenters download a backbone unless told not to.
        if "weights_backbone" in inspect.signature(build).parameters:
            build = partial(build, weights_backbone=None)
        return Architecture(f"torchvision:{name}", build, arguments)
