"""Tensors whose data lies in other files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import onnx
import onnx_ir as ir

from bnfold.files.atomic import real
from bnfold.files.structure import Body, Malformed


def external_tensors(graphs: list[Body]) -> list[onnx.TensorProto]:
    tensors = [t for graph in graphs for t in getattr(graph, "initializer", ())]
    attributes = (attribute for graph in graphs for node in graph.node for attribute in node.attribute)
    tensors += [t for a in attributes for t in ([a.t] if a.HasField("t") else a.tensors)]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def find_data(tensor: onnx.TensorProto, model: Path) -> Path:
    """The file that holds a tensor, past any symbolic links."""
    # A model hub's cache links both the model and its data into one folder of blobs.
    homes = (real(model.parent), real(model).parent)
    try:
        stored = cast(ir.ExternalTensor, ir.serde.deserialize_tensor(tensor, ""))
        size = stored.nbytes
        paths = [real(home / stored.location) for home in homes]
    except (ir.serde.SerdeError, TypeError, ValueError) as error:
        raise Malformed(f"the external data of '{tensor.name}' is described wrongly") from error
    path = next(filter(Path.exists, paths), paths[0])
    if not any(path.is_relative_to(home) for home in homes):
        raise Malformed(f"its external data '{stored.location}' lies outside the model's folder")
    if not path.is_file():
        raise Malformed(f"its external data file '{stored.location}' is missing")
    if stored.length not in (None, size):
        raise Malformed(f"the external data of '{tensor.name}' has the wrong length for its shape")
    if path.stat().st_size < (stored.offset or 0) + size:
        raise Malformed(f"its external data file '{stored.location}' is too short to hold '{tensor.name}'")
    return path


def relocate(tensors: list[onnx.TensorProto], locations: Iterable[Path]) -> None:
    for tensor, location in zip(tensors, locations, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location.as_posix()


def common_folder(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in files}))
