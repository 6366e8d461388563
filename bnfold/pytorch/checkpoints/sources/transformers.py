"""Hugging Face transformers: a folder, through the library's own loader, with no remote code and no network."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.architecture import Architecture, Arguments
from bnfold.pytorch.checkpoints.folders import entries, read_settings
from bnfold.pytorch.checkpoints.sources.source import Conventions, Source, blank_image
from bnfold.pytorch.checkpoints.sources.timm import refuse_loading
from bnfold.pytorch.checkpoints.state_dicts import without_counters
from bnfold.text import listing

# A config.json may ask for kernels from the hub. These use plain PyTorch, which is also what exports best.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "return_dict": True}
_PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
_KEEPS_PROPORTIONS = "the preprocessor keeps an image's proportions: to take every size, add --input-shape N,3,H,W"


class Transformers(Source):
    name = "transformers"

    def named(self, name: str, folder: Path | None, arguments: Arguments) -> Architecture | None:
        if not (kind := self._model_class(name)):
            return None
        if folder and (config := read_settings(folder / "config.json")):
            return self._pretrained(kind, folder, config, arguments, may_leave_weights=True)
        return Architecture(f"transformers:{name}", lambda **given: kind(kind.config_class(**given)), arguments)

    def described(self, folder: Path, config: dict[str, Any], arguments: Arguments) -> Architecture | None:
        if "model_type" not in config:
            return None
        names = config.get("architectures")
        if not (isinstance(names, list) and names):
            raise BadInput(f"{folder / 'config.json'} lists no architectures: add --model transformers:CLASS")
        if not (kind := self._model_class(str(names[0]))):
            raise BadInput(
                f"transformers {self.library().__version__} has no model '{names[0]}', and a folder's own code is "
                "never run: upgrade transformers, or add --model file.py:Name"
            )
        return self._pretrained(kind, folder, config, arguments, may_leave_weights=False)

    def adopt(self, module: Any, content: object) -> Conventions | None:
        if not sys.modules.get(self.name) or not isinstance(module, self.library().PreTrainedModel):
            return None
        config, name = module.config, module.main_input_name
        is_labelled = config.id2label and config.id2label.get(0) != "LABEL_0"
        labels = {"id2label": json.dumps(config.id2label, sort_keys=True)} if is_labelled else {}
        example, notes = _example(config) if name == "pixel_values" else (None, ())
        return Conventions(example, notes, name, prepare=lambda shape: labels)

    def _model_class(self, name: str) -> Any:
        library = self.library()
        with blaming(f"cannot import {name} from transformers"):
            found = getattr(library, name, None)
            return found if isinstance(found, type) and issubclass(found, library.PreTrainedModel) else None

    def _pretrained(
        self, kind: Any, folder: Path, config: dict[str, Any], arguments: Arguments, may_leave_weights: bool
    ) -> Architecture:
        for key, value in entries(config):
            if key in ("model_args", "backbone_kwargs"):  # these go on to timm
                refuse_loading(value)
            elif key in ("architecture", "backbone") and isinstance(value, str) and ":" in value:
                raise BadInput(f"config.json may not load anything, as the {key} '{value}' would")
            elif key == "quantization_config" and value:
                raise BadInput(f"{folder} holds quantized weights, and only float models can be exported")
        load = partial(self._load, kind, folder, config, may_leave_weights)
        return Architecture(f"transformers:{kind.__name__}", load, arguments, loads_its_weights=True)

    def _load(
        self, kind: Any, folder: Path, config: object, may_leave_weights: bool, /, **arguments: object
    ) -> nn.Module:
        with TemporaryDirectory() as scratch, _offline_and_silent(), blaming(f"transformers cannot load {folder}"):
            # Pass a copy of the checked config, since in its own folder it could redirect to another file.
            Path(scratch, "config.json").write_text(json.dumps(config))
            module, found = kind.from_pretrained(
                folder,
                config=scratch,
                **_PLAIN | arguments,
                dtype=torch.float32,
                trust_remote_code=False,
                use_kernels=False,
                weights_only=True,
                ignore_mismatched_sizes=True,  # to name them below
                output_loading_info=True,
            )
        faults = {
            "the folder lacks": found["missing_keys"],
            "the folder has other shapes for": [name for name, *_ in found["mismatched_keys"]],
            "the model has no place for": () if may_leave_weights else without_counters(found["unexpected_keys"]),
        }
        if causes := [f"{fault} {listing(sorted(names), 3)}" for fault, names in faults.items() if names]:
            raise BadInput(
                f"the weights do not fit {kind.__name__}: {'; '.join(causes)}. "
                "With --model transformers:CLASS, a class takes the weights that it has a place for"
            )
        return module  # type: ignore[no-any-return]


@contextmanager
def _offline_and_silent() -> Iterator[None]:
    with (
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        # It asks the hub about a backbone's name before it tries timm, even for a local folder.
        patch("huggingface_hub.HfApi.repo_exists", return_value=False),
        patch("transformers.utils.logging._tqdm_active", False),
        patch.object(logging.getLogger("transformers"), "handlers", [logging.NullHandler()]),
    ):
        yield


def _example(config: Any) -> tuple[torch.Tensor | None, tuple[str, ...]]:
    """A blank image as large as the preprocessor would make a square one, and a note if other images differ."""
    folder = Path(config.name_or_path)
    alone, with_others = (read_settings(folder / name) if config.name_or_path else {} for name in _PREPROCESSORS)
    settings = alone or with_others.get("image_processor") or {}
    with blaming(f"cannot read the image size in the preprocessor's config in {folder}"):
        crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
        size = crop or settings.get("size") or getattr(config, "image_size", None)
        notes = (_KEEPS_PROPORTIONS,) if isinstance(size, dict) and size.get("longest_edge") else ()
        if isinstance(size, dict):
            edge = size.get("shortest_edge") or size.get("longest_edge")
            size = edge or [size.get(side) or size[f"max_{side}"] for side in ("height", "width")]
        sides = size if isinstance(size, list | tuple) else (size, size)
        return blank_image(getattr(config, "num_channels", 3), *sides) if size else None, notes
