"""A folder of photos as the input of a model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bnfold.errors import BadInput

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_LONGEST_SIDE = 640  # of a photo, where the model's height and width are dynamic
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

    def arranged(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """A batch of images, with its channels moved to the model's axis if they plainly are at the other end."""
        other_axis = -1 if self.channel_axis == -3 else -3
        is_misplaced = pixels.shape[self.channel_axis] != self.channels == pixels.shape[other_axis]
        return np.moveaxis(pixels, other_axis, self.channel_axis) if is_misplaced else pixels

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


def visible_files(folder: Path) -> list[Path]:
    """The files in a folder and below it that are not hidden, in a fixed order. Links to folders are followed once."""
    files: list[Path] = []
    visited: set[Path] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in visited)
        files += (Path(parent, name) for name in names if name[0] != "." and Path(parent, name).is_file())
    return sorted(files)


def read_photo(path: Path, layout: Layout) -> NDArray[np.uint8]:
    with Image.open(path, formats=_FORMATS) as image:
        return pixels_of(image, layout)


def pixels_of(image: Image.Image, layout: Layout) -> NDArray[np.uint8]:
    """Upright, and stretched to the model's size."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would turn all that is above 255 white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, whose scale is not known")
    image = image.convert("RGB" if layout.channels == 3 else "L").resize(layout.size_for(*image.size))
    return np.moveaxis(np.atleast_3d(np.asarray(image)), -1, layout.channel_axis)


def is_photo(path: Path) -> bool:
    """Going by its content, whatever its name."""
    try:
        if not _has_signature(path):
            return False
        Image.open(path, formats=_FORMATS).close()
    except Image.DecompressionBombError:  # reading it will say that it is too large
        return True
    except (OSError, ValueError):
        return False
    return True


def _has_signature(path: Path) -> bool:
    """Spares `Image.open` the other files, for which Ultralytics patches it to install a plugin."""
    Image.init()
    with path.open("rb") as file:
        start = file.read(16)
    return any(accepts and accepts(start) for name, (_, accepts) in Image.OPEN.items() if name in _FORMATS)
