"""A folder of photos as the input of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bnfold.errors import BadInput

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_LONGEST_SIDE = 640  # of a photo, where the model leaves its size open
_STRIDE = 32  # most networks need a multiple of it


@dataclass(frozen=True)
class Layout:
    """How a model takes images. A height or width of None is dynamic."""

    channels: int
    channel_axis: int
    height: int | None
    width: int | None

    @classmethod
    def of(cls, name: str, dims: Sequence[object] | None) -> Layout:
        sizes = [dim if isinstance(dim, int) else None for dim in dims or ()]
        match sizes:
            case [_, 3 as channels, height, width] | [_, 1 as channels, height, width] if (channels, width) != (1, 3):
                return cls(channels, -3, height, width)
            case [_, height, width, 1 | 3 as channels]:
                return cls(channels, -1, height, width)
        shape = ", ".join(str(size or "?") for size in sizes)
        raise BadInput(f"the input '{name}' has the shape [{shape}], which is no batch of images with 1 or 3 channels")

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """A dynamic side keeps the photo's proportions."""
        if self.width and self.height:
            return self.width, self.height
        if self.width or self.height:
            zoom = self.width / width if self.width else (self.height or 0) / height
        else:
            zoom = min(_LONGEST_SIDE / max(width, height), 1)
        free_width, free_height = (max(round(side * zoom / _STRIDE), 1) * _STRIDE for side in (width, height))
        return self.width or free_width, self.height or free_height


@dataclass(frozen=True)
class PixelScale:
    """How pixels from 0 to 255 become a model's input. The mean and deviation are in the model's channel order."""

    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    is_bgr: bool

    def __post_init__(self) -> None:
        if self.std.min() <= 0:
            raise BadInput(f"--image-std divides the pixels, so it must be positive, not {self.std.min():g}")
        if self.std.max() < 1:
            mean, std = (",".join(f"{255 * x:g}" for x in values) for values in (self.mean, self.std))
            raise BadInput(f"pixels run from 0 to 255, not to 1: did you mean --image-mean {mean} --image-std {std}?")

    def apply(self, pixels: NDArray[Any], layout: Layout) -> NDArray[np.float32]:
        for flag, values in (("--image-mean", self.mean), ("--image-std", self.std)):
            if values.size not in (1, layout.channels):
                raise BadInput(f"{flag} has {values.size} values, but the model takes {layout.channels} channel(s)")
        last = np.moveaxis(np.flip(pixels, layout.channel_axis) if self.is_bgr else pixels, layout.channel_axis, -1)
        scaled = (last.astype(np.float32) - self.mean.astype(np.float32)) / self.std.astype(np.float32)
        return np.moveaxis(np.asarray(scaled, np.float32), -1, layout.channel_axis)


def find_photos(folder: Path) -> tuple[list[Path], list[Path]]:
    """The photos in a folder and below it, going by their content, and the other files that are not hidden."""
    photos: list[Path] = []
    others: list[Path] = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            (photos if _is_photo(path) else others).append(path)
    return photos, others


def read_photo(path: Path, layout: Layout) -> NDArray[np.uint8]:
    """Upright, and stretched to the model's size."""
    with Image.open(path, formats=_FORMATS) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # converting would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, whose scale is not known")
    image = image.convert("RGB" if layout.channels == 3 else "L").resize(layout.size_for(*image.size))
    return np.moveaxis(np.atleast_3d(np.asarray(image)), -1, layout.channel_axis)


def _is_photo(path: Path) -> bool:
    try:
        Image.open(path, formats=_FORMATS).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True
