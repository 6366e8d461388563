"""Loading a state dict into a module, with an error if any weight is missing or left over."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnfold.errors import BadInput, blaming
from bnfold.text import listing

WRAPPED = ("module", "_orig_mod")  # where DataParallel and torch.compile keep the real module

# No output depends on these. The last two are left by the thop profiler.
_COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")
_ADVICE = "Check --model, and set what differs with --model-arg KEY=VALUE (num_classes=10, say)"


def plain(name: str) -> str:
    """A name without what DataParallel and torch.compile put into it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def shapes(tensors: Mapping[str, Any]) -> dict[str, torch.Size | None]:
    """The shapes of the weights by their plain names, pruned or not. A lazy layer's are not known yet."""
    pruned = _pruned(tensors)
    masks = {f"{name}_mask" for name in pruned}
    names = {name: name for name in without_counters(tensors) if name not in masks}
    return {
        plain(short): None if nn.parameter.is_lazy(tensors[name]) else getattr(tensors[name], "shape", None)
        for name, short in (names | {f"{name}_orig": name for name in pruned}).items()
    }


def load(module: nn.Module, tensors: Mapping[str, Any], architecture: str) -> None:
    _make_room_for_statistics(module, {plain(name) for name in tensors})
    own = module.state_dict(keep_vars=True)
    own_names = {plain(name): name for name in own}
    tensors = _with_masks_applied(tensors, own_names)
    state: Any = OrderedDict(
        (name if name in own else own_names.get(plain(name), plain(name)), tensor) for name, tensor in tensors.items()
    )
    if len(state) < len(tensors):
        raise BadInput("the checkpoint has some tensors twice, with and without `module.`: save only one set")
    # Without version metadata, layers convert old names. That is wanted only if some names are missing.
    state._metadata = own._metadata if shapes(state).keys() >= shapes(own).keys() else None  # type: ignore[attr-defined]
    what = f"the weights do not fit {architecture}"
    try:
        with blaming(what, _ADVICE):
            missing, unexpected = module.load_state_dict(state, strict=False)
    except BadInput:
        # Shapes are compared only now, because a layer may resize its tensors as it loads, as an observer does.
        if misshapen := _misshapen(state, module.state_dict()):
            raise BadInput(f"{what}: {listing(misshapen, 2)}. {_ADVICE}") from None
        raise
    loaded = {id(own[name]) for name in own.keys() - missing}  # safetensors keeps one name of a shared tensor
    faults = {
        "the checkpoint lacks": [name for name in without_counters(missing) if id(own[name]) not in loaded],
        "the model has no place for": without_counters(unexpected),
    }
    if causes := [f"{fault} {listing(names, 3)}" for fault, names in faults.items() if names]:
        raise BadInput(f"{what}: {'; '.join(causes)}. {_ADVICE}")


def _misshapen(given: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    wanted = shapes(own)
    return [
        f"{name} is {list(shape)} where it needs {list(needed)}"
        for name, shape in shapes(given).items()
        if (needed := wanted.get(name)) and shape is not None and shape != needed
    ]


def without_counters(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.rpartition(".")[2] not in _COUNTERS]


def _pruned(tensors: Mapping[str, Any]) -> list[str]:
    """The weights that torch's pruning has replaced with `NAME_orig` and `NAME_mask`."""
    stems = (name.removesuffix("_orig") for name in tensors if name.endswith("_orig"))
    return [
        stem
        for stem in stems
        if stem not in tensors
        and torch.is_tensor(mask := tensors.get(f"{stem}_mask"))
        and mask.shape == tensors[f"{stem}_orig"].shape
    ]


def _with_masks_applied(tensors: Mapping[str, Any], own_names: Container[str]) -> dict[str, Any]:
    result = dict(tensors)
    for name in _pruned(tensors):
        if plain(f"{name}_mask") not in own_names:
            result[name] = result.pop(f"{name}_orig") * result.pop(f"{name}_mask")
    return result


def _make_room_for_statistics(module: nn.Module, names: Container[str]) -> None:
    """Let layers with track_running_stats=False load the statistics that recalibration has saved for them."""
    for name, layer in module.named_modules():
        is_saved = plain(f"{name}.running_mean").lstrip(".") in names
        if isinstance(layer, _BatchNorm) and is_saved:
            track_statistics(layer)


def track_statistics(layer: _BatchNorm, device: torch.device | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The running mean and variance, which a layer without them is given."""
    if layer.running_mean is None or layer.running_var is None:
        layer.running_mean = torch.zeros(layer.num_features, device=device)
        layer.running_var = torch.ones(layer.num_features, device=device)
        layer.track_running_stats, layer.num_batches_tracked = True, torch.tensor(0, device=device)
    return layer.running_mean, layer.running_var
