"""Reading an ONNX file, with a clear error if it is damaged or something else."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from threading import Thread

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from bnfold import limits
from bnfold.errors import BadInput, root_cause
from bnfold.files import wire
from bnfold.files.external import common_folder, external_tensors, find_data, relocate
from bnfold.files.extras import drop_invented_value_info, set_aside
from bnfold.files.structure import Malformed, check_structure, check_tensors, graphs_of
from bnfold.garbage import collector_paused

ModelLike = str | os.PathLike[str] | onnx.ModelProto

_ARCHIVE = "a PyTorch checkpoint or another archive; convert it with `bnfold export` first"
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": "an HDF5 file, as Keras writes",
    b"PK\x03\x04": _ARCHIVE,
    b"\x80": _ARCHIVE,
}

# onnx-ir logs warnings about what it repairs or skips. The cases that matter raise errors here.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class ModelFile:
    """A serialized model, with the files that hold its external data."""

    name: str
    source: bytes | memoryview | Path
    data_files: frozenset[Path] = frozenset()

    @property
    def data(self) -> bytes | memoryview:
        return np.fromfile(self.source, np.uint8).data if isinstance(self.source, Path) else self.source

    def proto(self) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self.data)  # type: ignore[arg-type]

    def __bytes__(self) -> bytes:
        return self.source.read_bytes() if isinstance(self.source, Path) else bytes(self.source)

    @property
    def folder(self) -> Path | None:
        """Where the locations of external tensors start from."""
        return common_folder(self.data_files) if self.data_files else None

    @property
    def size(self) -> int:
        own = self.source.stat().st_size if isinstance(self.source, Path) else len(self.source)
        return own + sum(path.stat().st_size for path in self.data_files)


@dataclass(frozen=True)
class Document:
    """A model open for editing. `extras` holds what onnx-ir cannot represent, to be put back on saving."""

    file: ModelFile
    model: ir.Model
    extras: onnx.ModelProto


def load(model: ModelLike) -> Document:
    """Open a private copy of a model. External data is checked, but stays on disk."""
    return reopen(*read_bytes(model))


def read_bytes(model: ModelLike) -> tuple[ModelFile, Path | None]:
    """The model, not yet parsed, and its path if it has one."""
    if isinstance(model, onnx.ModelProto):
        try:
            return ModelFile("the model", model.SerializeToString()), None
        except EncodeError:
            raise BadInput("the model is over 2 GiB: save it with external data and pass its path") from None
    if not isinstance(model, str | os.PathLike):
        raise BadInput(f"expected a path or an onnx.ModelProto, not {type(model).__name__}")
    return ModelFile(str(model), _read(Path(model))), Path(model)


@collector_paused()
def reopen(file: ModelFile, path: Path | None = None) -> Document:
    """Parse a file again. `path` is where to look for its external data, unless `file` has found that already."""
    proto, weights = parsed = _parse(file)
    try:
        graphs = list(graphs_of(proto.graph, *proto.functions))
        if tensors := external_tensors(graphs):
            file = _with_data_found(parsed, tensors, file, path)
        extras = set_aside(proto, graphs)
        check_tensors(proto.graph, file.size)
        model = ir.serde.deserialize_model(proto)
        for name, array in weights.items():
            if value := model.graph.initializers.get(name):
                value.const_value = ir.Tensor(array, name=name)
        drop_invented_value_info(model, graphs)
        check_structure(model, {tensor.values.name for tensor in extras.graph.sparse_initializer})
    except (Malformed, ir.serde.SerdeError, OSError) as error:
        raise BadInput(f"cannot read {file.name}: {root_cause(error)}") from None
    return Document(file, model, extras)


def _with_data_found(
    parsed: wire.Parsed, tensors: list[onnx.TensorProto], file: ModelFile, path: Path | None
) -> ModelFile:
    """Resolve external data: to paths relative to one folder for onnxruntime, and absolute ones for onnx-ir."""
    home = path or (file.folder and file.folder / "model")
    if not home:
        raise Malformed("its external data is not loaded; pass the path of the file instead")
    paths = [find_data(tensor, home) for tensor in tensors]
    folder = common_folder(paths)
    relocate(tensors, (path.relative_to(folder) for path in paths))
    found = ModelFile(file.name, parsed.whole().SerializeToString(), frozenset(paths))
    relocate(tensors, paths)
    # onnx-ir does not move the external data of functions when it saves.
    for tensor in external_tensors(list(graphs_of(*parsed.proto.functions))):
        (loaded,) = ir.external_data.convert_tensors_from_external([ir.serde.deserialize_tensor(tensor)])
        tensor.CopyFrom(ir.serde.serialize_tensor(loaded))
    return found


def _read(path: Path) -> memoryview:
    try:
        if path.is_dir():
            raise BadInput(f"{path} is a folder; name the .onnx file")
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a regular file")
        if (size := path.stat().st_size) > limits.PROTOBUF_BYTES:
            raise BadInput(f"{path} is not an ONNX model: those are under 2 GiB, with more kept as external data")
        with path.open("rb") as file:
            return _read_while_onnx_starts(file, size)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def _read_while_onnx_starts(file: BufferedReader, size: int) -> memoryview:
    """Read on a thread while onnx builds its operator schemas, which takes as long as reading 40 MB."""
    buffer = np.empty(size, np.uint8).data  # numpy asks for huge pages, which halves the time

    def read_ahead() -> None:
        with suppress(OSError):  # the read below raises it again
            file.readinto(buffer)

    (reader := Thread(target=read_ahead)).start()
    onnx.defs.has("Conv")
    reader.join()
    file.readinto(buffer[file.tell() :])
    return buffer[: file.tell()]


def _parse(file: ModelFile) -> wire.Parsed:
    data = file.data
    try:
        parsed = wire.parse(data)
        if parsed.proto.graph.output and parsed.proto.opset_import:
            return parsed
    except DecodeError:
        pass
    raise BadInput(f"{file.name} is not an ONNX model: it is {what_it_is(bytes(data[:256]))}")


def what_it_is(start: bytes) -> str:
    """What an unreadable file seems to be, judged by its first bytes, as in "a gzip archive"."""
    if not start:
        return "empty"
    if start[8:10] == b'{"':  # safetensors
        return _ARCHIVE
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    kinds = (kind for magic, kind in _LOOKALIKES.items() if text.startswith(magic))
    return next(kinds, "cut short, damaged or another format")
