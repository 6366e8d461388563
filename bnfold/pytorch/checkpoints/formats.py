"""Telling a checkpoint's format by its content, and reading it."""

import io
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import serialization

from bnfold.errors import BadInput, blaming
from bnfold.files.load import what_it_is
from bnfold.pytorch.checkpoints.architecture import TRUST, MissingFlag
from bnfold.pytorch.checkpoints.rebuilding import Rebuilder
from bnfold.pytorch.checkpoints.unpickling import pickle_module

_LEGACY_MAGIC = serialization.MAGIC_NUMBER.to_bytes(10, "little")


class Format(StrEnum):
    TORCH = "torch.save"
    LEGACY = "legacy torch.save"
    SAFETENSORS = "safetensors"
    TORCHSCRIPT = "TorchScript"
    PT2 = "torch.export"
    PICKLE = "pickle"


_RUN_CODE = (Format.TORCHSCRIPT, Format.PT2, Format.PICKLE)
# Records that identify an archive, in order of precedence: any of the three can have a data.pkl.
_RECORDS = {"constants.pkl": Format.TORCHSCRIPT, "archive_format": Format.PT2, "data.pkl": Format.TORCH}


def read(path: Path, trust: bool, own_names: Mapping[str, object]) -> tuple[Format, Any]:
    """What the file holds, on the CPU. It is opened once, and the reader that tells its format also loads it."""
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "there is no such file"
        raise BadInput(f"cannot read {path}: {cause}")
    with blaming(f"cannot read {path}"):
        file = path.open("rb")
    with file:
        kind, archive = _identify(path, file)
        is_traced = kind is Format.TORCHSCRIPT and archive.has_record("traced_inputs.pkl")
        if kind in _RUN_CODE and not trust:
            raise MissingFlag(
                f"{path} is a {kind} file, and loading one can run code. If you know its source, add {TRUST}",
                knows_inputs=is_traced or kind is Format.PT2,
            )
        file.seek(0)
        pickle, torch_readers = pickle_module(trust, own_names), vars(serialization)
        advice = "" if trust or kind is Format.SAFETENSORS else f"It is damaged, or needs {TRUST}"
        # torch.load would detect the format again, and might run the file as TorchScript.
        with blaming(f"cannot read {path} as a {kind} file", advice):
            match kind:
                case Format.SAFETENSORS:
                    return kind, safetensors.torch.load_file(path)
                case Format.TORCHSCRIPT:
                    return kind, torch.jit.load(file, "cpu", _restore_shapes=is_traced)  # type: ignore[no-untyped-call]
                case Format.PT2:
                    return kind, torch.export.load(file)
                case Format.PICKLE:
                    return kind, pickle.load(file)
                case Format.TORCH:
                    content = torch_readers["_load"](archive, "cpu", pickle, encoding="utf-8")
                case Format.LEGACY:  # given a real file, torch first tries to unpack it as a tar archive
                    content = torch_readers["_legacy_load"](io.BytesIO(file.read()), "cpu", pickle, encoding="utf-8")
            return kind, content if trust else Rebuilder(own_names).rebuild(content)


def _identify(path: Path, file: IO[bytes]) -> tuple[Format, Any]:
    """The format, and for a zip archive torch's reader of it."""
    start = file.read(256)
    file.seek(0)
    if start.startswith(b"PK\x03\x04"):
        with blaming(f"{path} is cut short, damaged, or a zip archive that PyTorch did not write"):
            archive: Any = torch._C.PyTorchFileReader(file)
            for record, kind in _RECORDS.items():
                if archive.has_record(record):
                    return kind, archive
        raise BadInput(f"{path} is a zip archive that PyTorch did not write; unpack it and name the checkpoint")
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 2**32:
        return Format.SAFETENSORS, None
    if start.startswith(b"\x80"):
        return Format.LEGACY if _LEGACY_MAGIC in start[:64] else Format.PICKLE, None
    other = "probably an ONNX model already; give it to `bnfold fold`" if start.startswith(b"\x08") else None
    raise BadInput(f"{path} is not a PyTorch checkpoint: it is {other or what_it_is(start)}")
