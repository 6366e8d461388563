"""Finding the weights among all that a checkpoint holds, and loading every one of them or none."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints.unpickling import Placeholder
from bnfold.pytorch.user_code import blaming, listing

# Classes that only pass their input on, and the names under which they keep the real module.
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "OptimizedModule", "AveragedModel", "ModelEmaV2", "ModelEmaV3")
_WRAPPED = ("module", "_orig_mod")
# No output depends on these.
_COUNTERS = ("num_batches_tracked", "n_averaged")


@dataclass(frozen=True)
class Weights:
    """Tensors saved together under `key`, with their module if that was saved whole."""

    key: str
    tensors: dict[str, Any]
    module: nn.Module | None = None

    def under(self, prefix: str) -> "Weights":
        """The part whose names start with `prefix`, as those in a Lightning module may with `model`."""
        if not prefix:
            return self
        names = {name: _plain(name) for name in self.tensors if _plain(name).startswith(f"{prefix}.")}
        inside = {plain.removeprefix(f"{prefix}."): self.tensors[name] for name, plain in names.items()}
        children = {_plain(name): child for name, child in self.module.named_modules()} if self.module else {}
        return Weights(_joined(self.key, prefix), inside, children.get(prefix))


def unwrapped(module: nn.Module) -> nn.Module:
    name = type(module).__name__
    inner = [child for key, child in module.named_children() if key in _WRAPPED]
    if isinstance(module, Placeholder):
        name = module.origin.rpartition(".")[2]
        inner += [argument for argument in module.arguments if isinstance(argument, nn.Module)]  # torch.compile
    return unwrapped(inner[0]) if inner and name in _WRAPPERS else module


def gather(content: object, wanted: str | None = None) -> list[Weights]:
    """Every module and every dictionary of tensors in a checkpoint, at any depth, once each or as `wanted`."""
    found: list[Weights] = []
    seen: set[int] = set()
    queue = deque([("", content)])
    while queue:
        key, item = queue.popleft()
        if id(item) in seen and not f"{wanted}.".startswith(f"{key}."):
            continue
        seen.add(id(item))
        item = unwrapped(item) if isinstance(item, nn.Module) else item
        if isinstance(item, Placeholder) and not item.was_module:
            # A layer among the arguments of an unknown call is not the model: the call might build one around it.
            item = {name: value for name, value in vars(item).items() if name != "arguments"}
        if isinstance(item, nn.Module):
            if (tensors := item.state_dict()) or not key:  # not a loss function or a transform
                found.append(Weights(key, tensors, item))
        elif isinstance(item, Mapping):
            tensors = {str(name): t for name, t in item.items() if torch.is_tensor(t) or "_extra_state" in str(name)}
            found += [Weights(key, tensors)] if tensors else []
            queue += [(_joined(key, str(name)), value) for name, value in item.items()]
        elif isinstance(item, list | tuple):
            queue += [(_joined(key, str(index)), value) for index, value in enumerate(item)]
    return found


def select(found: list[Weights], key: str) -> list[Weights]:
    """What lies under `--key`, which can lead into dictionaries and go on into the names of tensors."""
    wanted = f"{_plain(key)}."
    chosen = []
    for weights in found:
        start = f"{_plain(weights.key)}." if weights.key else ""
        if start.startswith(wanted):
            chosen.append(weights)
        elif wanted.startswith(start) and (part := weights.under(wanted.removeprefix(start)[:-1])).tensors:
            chosen.append(part)
    if not chosen:
        largest = [weights.key for weights in sorted(found, key=lambda w: -len(w.tensors)) if weights.key]
        advice = f"it has tensors under {listing(largest, 4)}" if largest else "leave --key out"
        raise BadInput(f"the checkpoint has no weights under --key {key}: {advice}")
    return chosen


def modules_among(found: list[Weights]) -> list[Weights]:
    return [weights for weights in found if weights.module is not None]


def only(candidates: list[Weights]) -> Weights:
    if len(candidates) > 1:
        choices = " or ".join(f"--key {weights.key}" for weights in candidates[:6])
        raise BadInput(f"the checkpoint has {len(candidates)} sets of weights for the model: choose with {choices}")
    return candidates[0]


def best_for(module: nn.Module, found: list[Weights]) -> Weights:
    """The one set of weights that has more of the module's tensors than any other."""
    wanted = _shapes(module.state_dict())
    if not wanted:
        raise BadInput(f"{type(module).__name__} has no weights, so the checkpoint cannot be its own")
    first = next(iter(wanted))
    candidates = []
    for whole in found:
        prefixes = [name.removesuffix(f".{first}") for name in _shapes(whole.tensors) if name.endswith(f".{first}")]
        for part in map(whole.under, ["", *prefixes]):
            has = _shapes(part.tensors)
            fit = (len(has.keys() & wanted.keys()), len(has.items() & wanted.items()), -len(has.keys() - wanted.keys()))
            candidates.append((fit, part, whole))
    best = max(fit for fit, _, _ in candidates)
    if not best[0]:
        return max(found, key=lambda weights: len(weights.tensors))  # for `load` to say what is wrong
    winners = [(part, whole) for fit, part, whole in candidates if fit == best]
    part, whole = only([part for part, _ in winners]), winners[0][1]
    if others := len(_shapes(whole.tensors)) - len(_shapes(part.tensors)):
        raise BadInput(
            f"the model's weights seem to be those under '{part.key}', but {others} more tensors are saved with "
            f"them. To leave those out, add --key {part.key}"
        )
    return part


def load(module: nn.Module, weights: Weights, architecture: str) -> None:
    own = module.state_dict(keep_vars=True)
    own_names = {_plain(name): name for name in own}
    state: Any = OrderedDict(
        (name if name in own else own_names.get(_plain(name), _plain(name)), tensor)
        for name, tensor in weights.tensors.items()
    )
    if len(state) < len(weights.tensors):
        raise BadInput("the checkpoint has some tensors twice, with and without `module.`: save only one set")
    # Layers convert what their older versions saved. Weights that have today's names need no converting.
    state._metadata = own._metadata if _shapes(state).keys() >= _shapes(own).keys() else None  # type: ignore[attr-defined]
    advice = "Check --model, and set what differs with --model-arg KEY=VALUE (num_classes=10, say)"
    what = f"the weights do not fit {architecture}"
    wanted = _shapes(own)
    misshapen = [
        f"{name} is {list(shape)} where it needs {list(needed)}"
        for name, shape in _shapes(state).items()
        if (needed := wanted.get(name)) and shape is not None and shape != needed
    ]
    if misshapen:
        raise BadInput(f"{what}: {listing(misshapen, 2)}. {advice}")
    with blaming(what, advice):
        missing, unexpected = module.load_state_dict(state, strict=False)
    loaded = {id(own[name]) for name in own.keys() - missing}  # safetensors keeps one name of a shared tensor
    faults = {
        "the checkpoint lacks": [name for name in _without_counters(missing) if id(own[name]) not in loaded],
        "the model has no place for": _without_counters(unexpected),
    }
    if causes := [f"{fault} {listing(names, 3)}" for fault, names in faults.items() if names]:
        raise BadInput(f"{what}: {'; '.join(causes)}. {advice}")


def _without_counters(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.endswith(_COUNTERS)]


def _shapes(tensors: Mapping[str, Any]) -> dict[str, torch.Size | None]:
    """The shapes of the tensors that matter, by their plain names. A lazy layer's are not known yet."""
    return {
        _plain(name): None if nn.parameter.is_lazy(tensors[name]) else getattr(tensors[name], "shape", None)
        for name in _without_counters(tensors)
    }


def _plain(name: str) -> str:
    """A name without what DataParallel and torch.compile put into it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))
