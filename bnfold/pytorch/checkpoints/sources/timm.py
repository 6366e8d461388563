"""timm: its networks by name, from a hub's folder, and saved whole."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.architecture import SPEC, Architecture, Arguments
from bnfold.pytorch.checkpoints.folders import entries
from bnfold.pytorch.checkpoints.sources.source import Conventions, Source, State, blank_image

_SETTINGS: dict[str, Callable[[Any], object]] = {"num_classes": int, "global_pool": str}
# Arguments with which timm would download weights, open a file or compile code.
_LOADING_WORDS = ("pretrained", "checkpoint_path", "cache_dir", "file", "url", "hub", "feature_cls")
_ACTIVATIONS = "gelu gelu_tanh hard_mish hard_sigmoid hard_swish mish quick_gelu sigmoid swish tanh"


class Timm(Source):
    name = "timm"
    layers = ("timm.layers", "timm.models")
    helpers = ("timm.layers.format.Format", "timm.models._features.FeatureInfo")
    functions = tuple(f"timm.layers.activations.{name}" for name in _ACTIVATIONS.split())

    def vetted(self, kind: type, state: State) -> State | None:
        # Only this class calls `forward_intermediates`, where some networks call any method named in `layer_names`.
        return None if kind.__name__ == "FeatureGetterNet" else state

    def named(self, name: str, folder: Path | None, arguments: Arguments) -> Architecture:
        timm = self.library()
        # A name with a source, as in hf-hub:NAME or local-dir:PATH, would make timm fetch it.
        if not timm.is_model(name) or not name.replace(".", "").replace("-", "").isidentifier():
            raise BadInput(f"timm has no model '{name}'; timm.list_models() gives their names")
        return Architecture(f"timm:{name}", partial(timm.create_model, name, pretrained=False), arguments)

    def described(self, folder: Path, config: dict[str, Any], arguments: Arguments) -> Architecture | None:
        if "architecture" not in config:
            return None
        with blaming(f"cannot read {folder / 'config.json'}", f"Mend it, or add {SPEC}"):
            saved = {key: kind(config[key]) for key, kind in _SETTINGS.items() if config.get(key) is not None}
            saved |= config.get("model_args") or {}
            refuse_loading(saved)
            if size := config.get("pretrained_cfg", config).get("input_size"):
                saved["pretrained_cfg_overlay"] = {"input_size": tuple(map(int, size))}
        return self.named(str(config["architecture"]), folder, saved | dict(arguments))

    def adopt(self, module: nn.Module, content: object) -> Conventions | None:
        with blaming("cannot read the model's pretrained_cfg"):
            size = getattr(module, "pretrained_cfg", {}).get("input_size")
            return Conventions(blank_image(getattr(module, "in_chans", size[0]), *size[1:])) if size else None


def refuse_loading(arguments: object) -> None:
    """Refuse arguments from a config.json that would download, open or compile something."""
    for key, value in entries(arguments):
        is_size = key.endswith(("_size", "_sizes"))  # such as pretrained_window_sizes
        if value and not is_size and any(word in key for word in _LOADING_WORDS):
            raise BadInput(f"the arguments in config.json may not load anything, as '{key}' would")
