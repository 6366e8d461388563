"""torchvision: its networks by name, and saved whole."""

import inspect
from functools import partial
from pathlib import Path

from bnfold.errors import blaming
from bnfold.pytorch.checkpoints.architecture import Architecture, Arguments
from bnfold.pytorch.checkpoints.sources.source import Source

_DETECTION = "BalancedPositiveNegativeSampler BoxCoder BoxLinearCoder Matcher SSDMatcher"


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
