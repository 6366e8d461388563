"""Telling a checkpoint's format by its content, and reading it."""

import io
import zipfile
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints.unpickling import TRUST, pickle_module
from bnfold.pytorch.user_code import blaming

HUB_FILES = ("model.safetensors", "pytorch_model.bin")

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the weights with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": "an HDF5 file, as Keras writes",
    b"\x08": "probably an ONNX model already; give it to `bnfold fold`",
}


class Format(StrEnum):
    TORCH = "torch.save"
    LEGACY = "legacy torch.save"
    SAFETENSORS = "safetensors"
    TORCHSCRIPT = "TorchScript"
    PT2 = "torch.export"
    PICKLE = "pickle"


_RUN_CODE = (Format.TORCHSCRIPT, Format.PT2, Format.PICKLE)
# The first member that an archive has decides: the other two have a data.pkl, or can have.
_ARCHIVE_MEMBERS = {"constants.pkl": Format.TORCHSCRIPT, "archive_format": Format.PT2, "data.pkl": Format.TORCH}


def weights_file(path: Path) -> Path:
    """The path itself, or the weights in a model hub's folder."""
    if not path.is_dir():
        return path
    for name in HUB_FILES:
        if (path / name).exists():
            return path / name
    raise BadInput(f"{path} is a folder without {' or '.join(HUB_FILES)}; name the checkpoint file")


def identify(path: Path) -> Format:
    if not path.is_file():
        raise BadInput(
            f"cannot read {path}: {'it is not a regular file' if path.exists() else 'there is no such file'}"
        )
    with blaming(f"cannot read {path}"), path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK\x03\x04"):
        members = _members(path)
        for member, found in _ARCHIVE_MEMBERS.items():
            if member in members:
                return found
        raise BadInput(f"{path} is a zip archive that PyTorch did not write; unpack it and name the checkpoint")
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 2**32:
        return Format.SAFETENSORS
    if start.startswith(b"\x80"):
        return Format.LEGACY if _LEGACY_MAGIC in start else Format.PICKLE
    kinds = [kind for magic, kind in _LOOKALIKES.items() if start.lstrip().startswith(magic)]
    kind = kinds[0] if kinds else "damaged or in another format" if start else "empty"
    raise BadInput(f"{path} is not a PyTorch checkpoint: it is {kind}")


def _members(path: Path) -> set[str]:
    with blaming(f"{path} is cut short or damaged"), zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def read(path: Path, kind: Format, trust: bool, own_names: Mapping[str, object]) -> Any:
    """What the file holds, on the CPU."""
    if kind in _RUN_CODE and not trust:
        raise BadInput(f"{path} is a {kind} file, and loading one can run code. If you know its source, add {TRUST}")
    pickle = pickle_module(trust, own_names)
    advice = "" if trust or kind is Format.SAFETENSORS else f"It is damaged, or needs {TRUST}"
    # Open files, not paths: torch goes by the suffix of a path.
    with blaming(f"cannot read {path} as a {kind} file", advice), path.open("rb") as file:
        match kind:
            case Format.TORCH:
                return torch.load(file, "cpu", pickle, weights_only=False)
            case Format.LEGACY:
                # Given a real file, torch first tries to unpack it as a tar archive.
                return torch.load(io.BytesIO(file.read()), "cpu", pickle, weights_only=False)
            case Format.SAFETENSORS:
                return safetensors.torch.load_file(path)
            case Format.TORCHSCRIPT:
                is_traced = "traced_inputs.pkl" in _members(path)
                return torch.jit.load(file, "cpu", _restore_shapes=is_traced)  # type: ignore[no-untyped-call]
            case Format.PT2:
                return torch.export.load(file)
            case Format.PICKLE:
                return pickle.load(file)
