"""A model hub's folder: weights under a usual name, with their description in JSON beside them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bnfold.errors import BadInput, blaming

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

_ENTRANCES = ("config.json", *WEIGHT_FILES, *(f"{name}.index.json" for name in WEIGHT_FILES))


def folder_of(path: Path) -> Path | None:
    """The folder that the user means, who may have named it or one of its files."""
    return path if path.is_dir() else path.parent if path.name in _ENTRANCES else None


def files_in(folder: Path) -> tuple[Path, ...]:
    paths = sorted(folder.glob("*"))
    return tuple(path for path in paths if path.suffix in (".json", ".safetensors", ".bin") and path.is_file())


def weights_file(path: Path) -> Path:
    """The path itself, or the weights in the folder that it stands for."""
    if path.name in WEIGHT_FILES or not (folder := folder_of(path)):
        return path
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name
    raise BadInput(f"{folder} is a folder without {' or '.join(WEIGHT_FILES)}; name the checkpoint file")


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    with blaming(f"cannot read {path}"):
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    if not isinstance(settings, dict):
        raise BadInput(f"cannot read {path}: it holds no JSON object")
    return settings


def entries(settings: object) -> Iterator[tuple[str, object]]:
    """The keys and values at every depth."""
    if isinstance(settings, dict):
        yield from settings.items()
        settings = list(settings.values())
    for inner in settings if isinstance(settings, list) else ():
        yield from entries(inner)
