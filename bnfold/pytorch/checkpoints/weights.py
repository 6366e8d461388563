"""Finding the weights among all that a checkpoint holds."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.architecture import MissingFlag
from bnfold.pytorch.checkpoints.state_dicts import WRAPPED, plain, shapes
from bnfold.pytorch.checkpoints.unpickling import Placeholder, origin
from bnfold.text import listing

# Classes that only pass their input on.
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "OptimizedModule", "AveragedModel", "ModelEmaV2", "ModelEmaV3")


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
        names = {name: plain(name) for name in self.tensors if plain(name).startswith(f"{prefix}.")}
        inside = {short.removeprefix(f"{prefix}."): self.tensors[name] for name, short in names.items()}
        children = {plain(name): child for name, child in self.module.named_modules()} if self.module else {}
        return Weights(_joined(self.key, prefix), inside, children.get(prefix))


def unwrapped(module: nn.Module) -> nn.Module:
    seen = set()
    while (origin(module) or type(module).__name__).rpartition(".")[2] in _WRAPPERS and module not in seen:
        seen.add(module)
        with blaming("the saved module is damaged"):
            inner = [child for key, child in module.named_children() if key in WRAPPED]
        if isinstance(module, Placeholder):
            inner += [argument for argument in module.arguments if isinstance(argument, nn.Module)]  # torch.compile
        module = inner[0] if inner else module
    return module


def gather(content: object, wanted: str | None = None) -> list[Weights]:
    """Every module and dictionary of tensors, at any depth. Each is listed once, and again under the `wanted` key."""
    found: list[Weights] = []
    seen: set[int] = set()
    queue = deque([("", content)])
    while queue:
        key, item = queue.popleft()
        if id(item) in seen and not f"{wanted}.".startswith(f"{key}."):
            continue
        seen.add(id(item))
        item = unwrapped(item) if isinstance(item, nn.Module) else item
        if isinstance(item, Placeholder) and not (isinstance(item.state, dict) and "_modules" in item.state):
            item = vars(item)  # not its arguments: a layer passed to a constructor is only a part of the model
        if isinstance(item, nn.Module):
            with blaming("the saved module is damaged"):
                tensors = item.state_dict()
            if tensors or not key:  # not a loss function or a transform
                found.append(Weights(key, tensors, item))
        elif isinstance(item, Mapping):
            tensors = {str(name): t for name, t in item.items() if torch.is_tensor(t) or "_extra_state" in str(name)}
            found += [Weights(key, tensors), *_without_and_with_average(key, tensors)] if tensors else []
            queue += [(_joined(key, str(name)), value) for name, value in item.items()]
        elif isinstance(item, list | tuple):
            queue += [(_joined(key, str(index)), value) for index, value in enumerate(item)]
    return found


def _without_and_with_average(key: str, tensors: dict[str, Any]) -> Iterator[Weights]:
    """MMCV saves the moving average of `a.b` in the same state dict, as `ema_a_b`."""
    named = {plain(name): tensor for name, tensor in tensors.items()}
    twins = {name: twin for name in named if (twin := f"ema_{name.replace('.', '_')}") in named}
    if twins:
        names = named.keys() - twins.values()
        key = key or "state_dict"
        yield Weights(key, {name: named[name] for name in named if name in names})
        yield Weights(f"{key}_ema", {name: named[twins.get(name, name)] for name in named if name in names})


def select(found: list[Weights], key: str) -> list[Weights]:
    """What lies under `--key`, which can lead into dictionaries and go on into the names of tensors."""
    wanted = f"{plain(key)}."
    chosen = []
    for weights in found:
        start = f"{plain(weights.key)}." if weights.key else ""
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
        raise MissingFlag(_choice(candidates))
    return candidates[0]


def likely_choice(found: list[Weights]) -> list[str]:
    """A hint to pass --key, if the largest sets of weights have the same layout and so will all fit the model."""
    layouts = [shapes(weights.tensors) for weights in found]
    twice = [layout for layout in sorted(layouts, key=len)[-3:] if layouts.count(layout) > 1]
    if not twice or 2 * len(twice[-1]) < max(map(len, layouts)):
        return []
    return [_choice([weights for weights, layout in zip(found, layouts, strict=True) if layout == twice[-1]])]


def _choice(candidates: list[Weights]) -> str:
    choices = " or ".join(f"--key {weights.key}" for weights in candidates[:6])
    return f"the checkpoint has {len(candidates)} sets of weights for the model: choose with {choices}"


def best_for(module: nn.Module, found: list[Weights]) -> Weights:
    """The one set of weights that fits best: by the names it shares, then the shapes, then the fewest left over."""
    wanted = shapes(module.state_dict())
    if not wanted:
        raise BadInput(f"{type(module).__name__} has no weights, so the checkpoint cannot be its own")
    first = next(iter(wanted))
    candidates = []
    for whole in found:
        prefixes = [name.removesuffix(f".{first}") for name in shapes(whole.tensors) if name.endswith(f".{first}")]
        for part in map(whole.under, ["", *prefixes]):
            has = shapes(part.tensors)
            fit = (len(has.keys() & wanted.keys()), len(has.items() & wanted.items()), -len(has.keys() - wanted.keys()))
            candidates.append((fit, part, whole))
    best = max(fit for fit, _, _ in candidates)
    if not best[0]:
        return max(found, key=lambda weights: len(weights.tensors))  # loading it will name the mismatch
    winners = [(part, whole) for fit, part, whole in candidates if fit == best]
    part, whole = only([part for part, _ in winners]), winners[0][1]
    if others := len(shapes(whole.tensors)) - len(shapes(part.tensors)):
        raise MissingFlag(
            f"the model's weights seem to be those under '{part.key}', but {others} more tensors are saved with "
            f"them. To leave those out, add --key {part.key}"
        )
    return part


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))
