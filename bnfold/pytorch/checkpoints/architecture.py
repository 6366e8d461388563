"""The network that weights belong to: named by `--model SPEC`, or by timm's config.json."""

import ast
import importlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from bnfold.errors import BadInput
from bnfold.pytorch.user_code import blaming, find

SPEC = "--model file.py:Name, package.module:Name, torchvision:NAME or timm:NAME"

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SETTINGS: dict[str, Callable[[Any], object]] = {"num_classes": int, "global_pool": str}
# Arguments with which timm would download weights, open a file or compile code.
_LOADING_WORDS = ("pretrained", "checkpoint_path", "cache_dir", "file", "url", "hub", "feature_cls")


@dataclass(frozen=True)
class Architecture:
    name: str
    make: Callable[..., object]
    arguments: Mapping[str, object] = field(default_factory=dict)
    neighbours: Mapping[str, object] = field(default_factory=dict)

    def build(self) -> nn.Module:
        with blaming(f"cannot build {self.name}", "Its arguments are given as --model-arg KEY=VALUE"):
            module = self.make(**self.arguments)
        if not isinstance(module, nn.Module):
            raise BadInput(f"{self.name} gives {type(module).__name__}, not a torch.nn.Module")
        return module

    def describes(self, module: object) -> bool:
        return inspect.isclass(self.make) and isinstance(module, self.make)


def parse_arguments(texts: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` pairs. A value is a Python literal, true, false or none in any case, or else text."""
    arguments: dict[str, object] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not key.isidentifier():
            raise BadInput(f"--model-arg takes KEY=VALUE, as in num_classes=10, not '{text}'")
        try:
            arguments[key] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            arguments[key] = _WORDS.get(value.lower(), value)
    return arguments


def from_spec(spec: str, arguments: Mapping[str, object]) -> Architecture:
    home, _, name = spec.partition(":")
    if not home or not name:
        raise BadInput(f"cannot tell what '{spec}' is: write {SPEC}")
    if home == "timm":
        return Architecture(spec, _timm_model(name), arguments)
    if home == "torchvision":
        return Architecture(spec, _torchvision_model(name), arguments)
    definition = find(spec)
    return Architecture(spec, definition.target, arguments, definition.neighbours)


def from_timm_config(path: Path, arguments: Mapping[str, object]) -> Architecture | None:
    """What a config.json describes, if it is one of timm's. It can choose among timm's own networks and no more."""
    if not path.is_file():
        return None
    with blaming(f"cannot read {path}", f"Mend it, or add {SPEC}"):
        config = json.loads(path.read_bytes())
        if "architecture" not in config:
            return None
        name, pretrained = config["architecture"], config.get("pretrained_cfg", config)
        saved = {key: kind(config[key]) for key, kind in _SETTINGS.items() if config.get(key) is not None}
        saved |= config.get("model_args") or {}
        if refused := [word for word in _LOADING_WORDS for key in _keys(saved) if word in key]:
            raise ValueError(f"its model_args may not load anything ('{refused[0]}')")
        if size := pretrained.get("input_size"):
            saved["pretrained_cfg_overlay"] = {"input_size": tuple(map(int, size))}
        return Architecture(f"timm:{name}", _timm_model(name), saved | dict(arguments))


def _keys(value: object) -> list[str]:
    """The keys of nested dictionaries, at every depth."""
    return [found for key, inner in value.items() for found in (key, *_keys(inner))] if isinstance(value, dict) else []


def _library(name: str) -> ModuleType:
    with blaming(f"cannot import {name}", f"Install it with `pip install {name}`"):
        return importlib.import_module(name)


def _timm_model(name: str) -> Callable[..., Any]:
    timm = _library("timm")
    # A name with a source, as in hf-hub:NAME or local-dir:PATH, would make timm fetch it.
    if not timm.is_model(name) or not name.replace(".", "").replace("-", "").isidentifier():
        raise BadInput(f"timm has no model '{name}'; timm.list_models() gives their names")
    return partial(timm.create_model, name, pretrained=False)


def _torchvision_model(name: str) -> Callable[..., Any]:
    with blaming("cannot use torchvision", "torchvision.models.list_models() gives its names"):
        builder: Callable[..., Any] = _library("torchvision").models.get_model_builder(name)
    # Detectors and segmenters download a backbone unless told not to.
    return (
        partial(builder, weights_backbone=None)
        if "weights_backbone" in inspect.signature(builder).parameters
        else builder
    )
