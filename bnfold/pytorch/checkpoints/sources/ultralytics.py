"""Ultralytics: a trainer's checkpoint, exported so that `YOLO("best.onnx")` predicts what `YOLO("best.pt")` does."""

import math
import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch import nn

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.sources.source import Conventions, Source, State, blank_image
from bnfold.reports import Shape

# For training and for reading images. Older heads keep `Detect.forward` as `detect`, which nothing calls now.
_UNUSED = ("args", "criterion", "transforms", "pt_path", "yaml_file", "detect")


class Ultralytics(Source):
    name = "ultralytics"
    layers = ("ultralytics.nn.modules", "ultralytics.nn.tasks")
    renamed: ClassVar = {
        "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
        "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
    }

    def library(self) -> Any:
        if sys.modules.get("ultralytics.nn.tasks"):
            return sys.modules[self.name]
        # On import it looks for the network, notes whether it may install packages, and changes the environment.
        with patch.dict(os.environ, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false"):
            library = super().library()
            import_module("ultralytics.nn.tasks")
        return library

    def vetted(self, kind: type, state: State) -> State:
        unused = _UNUSED if kind.__module__.startswith(self.layers) else ()
        return {key: value for key, value in state.items() if key not in unused}

    def preferred_key(self, content: object) -> str | None:
        if not isinstance(content, Mapping):
            return None
        return next((key for key in ("ema", "model") if self._is_model(content.get(key))), None)

    def adopt(self, module: Any, content: object) -> Conventions | None:
        if not self._is_model(module):
            return None
        saved = content if isinstance(content, Mapping) else {}
        if saved.get("modelopt"):
            raise BadInput("the checkpoint was trained for quantization, which only Ultralytics' own export restores")
        with blaming("cannot read the Ultralytics checkpoint"):
            defaults = self.library().utils.DEFAULT_CFG_DICT
            settings = defaults | dict(saved.get("train_args") or getattr(module, "args", {}))
            _set_export_mode(module, defaults)
            size, stride = settings["imgsz"], _stride(module)
            sides = [*size, *size][:2] if isinstance(size, list | tuple) else [size, size]
            example = blank_image(module.yaml.get("channels", 3), *(math.ceil(n / stride) * stride for n in sides))
        return Conventions(
            example,
            input_name="images",
            input_values=torch.linspace(0, 1, 256),
            output_names=("output0", "output1"),
            names_the_batch_dimension=False,  # its loader takes a name there to mean that any height and width will do
            prepare=partial(self._prepare, module, list(example.shape[2:])),
        )

    def _is_model(self, item: object) -> bool:
        tasks = sys.modules.get("ultralytics.nn.tasks")
        return tasks is not None and isinstance(item, tasks.BaseModel)

    def _prepare(self, module: Any, trained_size: list[int], shape: Shape) -> dict[str, str]:
        is_dynamic = any(isinstance(size, str) for size in shape[2:])
        batch = shape[0] if shape and isinstance(shape[0], int) else 1
        with blaming("cannot read the Ultralytics checkpoint"):
            head, library = module.model[-1], self.library()
            head.dynamic = is_dynamic  # otherwise its anchors are constants
            facts = {
                "author": "Ultralytics",
                "version": library.__version__,
                "license": "AGPL-3.0 License (https://ultralytics.com/license)",
                "stride": _stride(module),
                "task": getattr(module, "task", None) or library.nn.tasks.guess_model_task(module) or "detect",
                "head": type(head).__name__,
                "batch": batch,
                "imgsz": trained_size if is_dynamic else list(shape[2:]),
                "names": library.nn.autobackend.check_class_names(module.names),
                "args": {"batch": batch, "dynamic": is_dynamic, "nms": None},
                "channels": shape[1],
                "end2end": getattr(module, "end2end", False),
                "kpt_shape": getattr(head, "kpt_shape", None),
                "kpt_names": getattr(module, "kpt_names", None),
            }
        return {key: str(value) for key, value in facts.items() if value is not None}


def _stride(module: Any) -> int:
    return int(max(getattr(module, "stride", [32])))


def _set_export_mode(module: Any, defaults: Mapping[str, object]) -> None:
    if defaults["nms"] is None and hasattr(module, "end2end"):
        module.end2end = False  # as in these releases' own export, the NMS-free head is off by default
    head = module.model[-1]
    head.export, head.format, head.max_det = True, "onnx", defaults["max_det"]
    head.shape = None  # YOLO computes its anchors anew. RT-DETR keeps the saved ones, as it does in its own loader
    for layer in module.modules():
        if isinstance(layer, nn.Upsample):
            vars(layer).setdefault("recompute_scale_factor", None)
