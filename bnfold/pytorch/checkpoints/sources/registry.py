"""Asking each known library about a checkpoint. To support another, write its `Source` and add it to `SOURCES`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from bnfold.data.user_code import find
from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints.architecture import SPEC, Architecture, Arguments
from bnfold.pytorch.checkpoints.folders import read_settings
from bnfold.pytorch.checkpoints.sources.source import Conventions, Source, State
from bnfold.pytorch.checkpoints.sources.timm import Timm
from bnfold.pytorch.checkpoints.sources.torch import Torch, Torchvision
from bnfold.pytorch.checkpoints.sources.transformers import Transformers
from bnfold.pytorch.checkpoints.sources.ultralytics import Ultralytics

SOURCES = {source.name: source for source in (Torch(), Torchvision(), Timm(), Transformers(), Ultralytics())}


def source_of(full_name: str) -> Source | None:
    return SOURCES.get(full_name.partition(".")[0])


def architecture(spec: str | None, folder: Path | None, arguments: Arguments) -> Architecture | None:
    """What `--model` names, or else what the folder's config.json describes."""
    home, _, name = (spec or "").partition(":")
    if spec is not None and not (home and name):
        raise BadInput(f"cannot tell what '{spec}' is: write {SPEC}")
    if spec is None:
        config = read_settings(folder / "config.json") if folder else {}
        described = (source.described(folder, config, arguments) for source in SOURCES.values() if folder and config)
        return next(filter(None, described), None)
    if source := source_of(home):
        source.library()
        if home == source.name and (named := source.named(name, folder, arguments)):
            return named
    make, module = find(spec)
    return Architecture(spec, make, arguments, vars(module))


def preferred_key(content: object) -> str | None:
    return next(filter(None, (source.preferred_key(content) for source in SOURCES.values())), None)


def adopt(module: nn.Module, content: object) -> Conventions:
    """Set a module up for export as its library would."""
    found = next(filter(None, (source.adopt(module, content) for source in SOURCES.values())), Conventions())
    example = getattr(module, "example_input_array", None)  # Lightning's convention
    return found if example is None else replace(found, example=example)


# What a pickle may name without --trust. Each gives None for anything else.


def layer(full_name: str, own_names: Mapping[str, object]) -> type[nn.Module] | None:
    """A library's layer class, or else the user's. That is matched by name alone, as scripts save it in `__main__`."""
    current = source.renamed.get(full_name, full_name) if (source := source_of(full_name)) else full_name
    is_allowed = any(current.startswith(f"{package}.") for known in SOURCES.values() for package in known.layers)
    candidates = (_defined(current) if is_allowed else None, own_names.get(full_name.rpartition(".")[2]))
    return next((kind for kind in candidates if inspect.isclass(kind) and issubclass(kind, nn.Module)), None)


def helper(full_name: str) -> type | None:
    return _defined(full_name) if (source := source_of(full_name)) and full_name in source.helpers else None


def tensor_function(full_name: str) -> Callable[..., object] | None:
    return _defined(full_name) if (source := source_of(full_name)) and full_name in source.functions else None


def vetted(kind: type, state: State | None) -> State | None:
    for source in SOURCES.values():
        state = None if state is None else source.vetted(kind, state)
    return state


def import_quietly(full_name: str) -> None:
    """Import the library that a name is from, if it is a known one. The weights may be of use without it."""
    with suppress(BadInput):
        if source := source_of(full_name):
            source.library()


def _defined(full_name: str) -> Any:
    """Look a name up, importing only the library's top level. A class that a module merely imports is ignored."""
    module, _, name = full_name.rpartition(".")
    import_quietly(module)
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if not inspect.isclass(found) or f"{found.__module__}.".startswith(f"{module}.") else None
