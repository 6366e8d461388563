"""Reading an ONNX file, and refusing one that is not whole."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from bnfold import limits
from bnfold.collector import collector_paused
from bnfold.errors import BadInput, root_cause
from bnfold.graph.structure import check_structure

ModelLike = str | os.PathLike[str] | onnx.ModelProto
Body = onnx.GraphProto | onnx.FunctionProto

# onnx-ir warns about what it repairs or skips. Whatever matters of that is checked here.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_CHECKPOINT = "a PyTorch checkpoint or another archive; convert it with `bnfold export` first"
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
    b"PK\x03\x04": _CHECKPOINT,
    b"\x80": _CHECKPOINT,
    b"\x1f\x8b": "a gzip archive; unpack it first",
}


@dataclass(frozen=True)
class ModelFile:
    """A serialised model, with the files that hold its external data."""

    name: str
    source: bytes | memoryview | Path
    data_files: frozenset[Path] = frozenset()

    @property
    def data(self) -> bytes | memoryview:
        return _read(self.source) if isinstance(self.source, Path) else self.source

    @property
    def folder(self) -> Path | None:
        """Where the locations of external tensors start from."""
        return _common_folder(self.data_files) if self.data_files else None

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
    if isinstance(model, onnx.ModelProto):
        try:
            return reopen(ModelFile("the model", model.SerializeToString()))
        except EncodeError:
            raise BadInput("the model is over 2 GiB: save it with external data and pass its path") from None
    if not isinstance(model, str | os.PathLike):
        raise BadInput(f"expected a path or an onnx.ModelProto, not {type(model).__name__}")
    return reopen(ModelFile(str(model), _read(Path(model))), Path(model))


@collector_paused()
def reopen(file: ModelFile, path: Path | None = None) -> Document:
    """Parse a file anew. `path` says where its external data is to be looked for, if that is not yet known."""
    proto = _parse(file)
    try:
        graphs = list(graphs_of(proto.graph, *proto.functions))
        if external := external_tensors(graphs):
            home = path or (file.folder and file.folder / "model")
            if not home:
                raise ValueError("its external data is not loaded; pass the path of the file instead")
            paths = [_find_data(tensor, home) for tensor in external]
            folder = _common_folder(paths)
            relocate(external, (path.relative_to(folder) for path in paths))
            file = ModelFile(file.name, proto.SerializeToString(), frozenset(paths))
            relocate(external, paths)
            # onnx-ir does not move the external data of functions when it saves.
            for tensor in external_tensors(list(graphs_of(*proto.functions))):
                (loaded,) = ir.external_data.convert_tensors_from_external([ir.serde.deserialize_tensor(tensor)])
                tensor.CopyFrom(ir.serde.serialize_tensor(loaded))
        extras = _set_aside(proto, graphs)
        model = ir.serde.deserialize_model(proto)
        _forget_invented_notes(model, graphs)
        check_structure(model, {tensor.values.name for tensor in extras.graph.sparse_initializer})
    except (ir.serde.SerdeError, OSError, TypeError, ValueError) as error:
        raise BadInput(f"cannot read {file.name}: {root_cause(error)}") from None
    return Document(file, model, extras)


def _read(path: Path) -> memoryview:
    try:
        if path.is_dir():
            raise BadInput(f"{path} is a folder; name the .onnx file")
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a regular file")
        if path.stat().st_size > limits.PROTOBUF_BYTES:
            raise BadInput(f"{path} is not an ONNX model: those are under 2 GiB, with more kept as external data")
        return np.fromfile(path, np.uint8).data  # numpy asks for huge pages, which halves the time
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def _parse(file: ModelFile) -> onnx.ModelProto:
    data = file.data
    try:
        proto = onnx.ModelProto.FromString(data)  # type: ignore[arg-type]
        if proto.graph.output and proto.opset_import:
            return proto
    except DecodeError:
        pass
    start = bytes(data[:256]).removeprefix(b"\xef\xbb\xbf").lstrip()
    kinds = [kind for magic, kind in _LOOKALIKES.items() if start.startswith(magic)]
    if data[8:10] == b'{"':  # safetensors
        kinds = [_CHECKPOINT]
    if not data:
        kinds = ["empty"]
    raise BadInput(
        f"{file.name} is not an ONNX model: it is {kinds[0] if kinds else 'cut short, damaged or another format'}"
    )


def graphs_of(*roots: Body) -> Iterator[Body]:
    """The roots, and then every subgraph."""
    level = list(roots)
    for _ in range(limits.NESTING + 1):
        yield from level
        attributes = (attribute for graph in level for node in graph.node for attribute in node.attribute)
        level = [g for a in attributes for g in ([a.g] if a.HasField("g") else a.graphs)]
    if level:
        raise ValueError(f"its subgraphs are nested deeper than the limit of {limits.NESTING}")


def external_tensors(graphs: list[Body]) -> list[onnx.TensorProto]:
    tensors = [t for graph in graphs for t in getattr(graph, "initializer", ())]
    attributes = (attribute for graph in graphs for node in graph.node for attribute in node.attribute)
    tensors += [t for a in attributes for t in ([a.t] if a.HasField("t") else a.tensors)]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _find_data(tensor: onnx.TensorProto, model: Path) -> Path:
    """The file that holds a tensor, past any symbolic links."""
    stored = ir.serde.deserialize_tensor(tensor)
    assert isinstance(stored, ir.ExternalTensor)
    # A model hub's cache links both the model and its data into one folder of blobs.
    homes = (model.parent.resolve(), model.resolve().parent)
    paths = [Path(os.path.realpath(home / stored.location)) for home in homes]
    path = next(filter(Path.exists, paths), paths[0])
    if not any(path.is_relative_to(home) for home in homes):
        raise ValueError(f"its external data '{stored.location}' lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its external data file '{stored.location}' is missing")
    if stored.length not in (None, stored.nbytes):
        raise ValueError(f"the external data of '{tensor.name}' has the wrong length for its shape")
    if path.stat().st_size < (stored.offset or 0) + stored.nbytes:
        raise ValueError(f"its external data file '{stored.location}' is too short to hold '{tensor.name}'")
    return path


def relocate(tensors: list[onnx.TensorProto], locations: Iterable[Path]) -> None:
    for tensor, location in zip(tensors, locations, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location.as_posix()


def _common_folder(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in files}))


def _set_aside(proto: onnx.ModelProto, graphs: list[Body]) -> onnx.ModelProto:
    """Take out map types, sparse initializers and training graphs, on which onnx-ir raises or which it drops."""
    graph = proto.graph
    if any(getattr(inner, "sparse_initializer", None) for inner in graphs[1:]):
        raise ValueError("sparse initializers inside a subgraph are not supported")
    if any(
        onnx.TensorProto.EXTERNAL in (t.values.data_location, t.indices.data_location) for t in graph.sparse_initializer
    ):
        raise ValueError("sparse initializers with external data are not supported")
    inputs = {info.name: info for info in graph.input}
    for info in graph.output:  # onnx-ir has one value for both, and would take the output's word for its type
        if info.name in inputs:
            info.type.CopyFrom(inputs[info.name].type)
    extras = onnx.ModelProto(training_info=proto.training_info)
    extras.graph.sparse_initializer.extend(graph.sparse_initializer)
    for field in ("input", "output", "value_info"):
        for info in getattr(graph, field):
            if _holds_map(info.type):
                getattr(extras.graph, field).append(info)
                info.ClearField("type")
    return extras


def _forget_invented_notes(model: ir.Model, graphs: list[Body]) -> None:
    """onnx-ir gives each initializer a type and shape, which it would save as a note that the file never had."""
    noted = {info.name for graph in graphs for info in graph.value_info}
    for graph in model.graphs() if len(graphs) > 1 else [model.graph]:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.const_value.dtype:
                raise ValueError(f"its tensor '{value.name}' has no type")
            if not (value.name in noted or value.is_graph_input() or value.is_graph_output()):
                value.type = value.shape = None


def _holds_map(kind: onnx.TypeProto) -> bool:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    return kind.HasField("map_type")
