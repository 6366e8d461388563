"""A model as protobuf: in memory, or in pieces that are written one at a time."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from bnfold import limits
from bnfold.errors import BadInput, root_cause
from bnfold.files import wire
from bnfold.files.external import external_tensors, relocate
from bnfold.files.extras import put_back
from bnfold.files.structure import graphs_of
from bnfold.graph.storage import every_graph
from bnfold.graph.view import PRECISION_OF

Piece = bytes | ir.TensorProtocol  # a tensor stands for its raw data, which is computed only when written
_KEPT_WHOLE = (ir.ExternalTensor, ir.StringTensor)


def weight_bytes(model: ir.Model) -> int:
    tensors = [value.const_value for graph in every_graph(model) for value in graph.initializers.values()]
    return sum(tensor.nbytes for tensor in tensors if tensor and tensor.dtype != ir.DataType.STRING)


def fits_in_one_file(model: ir.Model) -> bool:
    return weight_bytes(model) <= limits.PROTOBUF_BYTES * 63 / 64  # the rest is room for the nodes


def in_memory(model: ir.Model, extras: onnx.ModelProto | None = None) -> memoryview:
    """The bytes of a file with all the model's weights inside."""
    if not fits_in_one_file(model):
        raise BadInput("the model is over 2 GiB, so it cannot be returned in memory: give an output path")
    pieces = in_pieces(ir.external_data.load_to_model(model), extras)
    buffer, start = np.empty(length(pieces), np.uint8).data, 0  # numpy allocates huge pages, which is faster
    for data in map(raw_data, pieces):
        buffer[start : start + len(data)] = data
        start += len(data)
    return buffer


def in_pieces(model: ir.Model, extras: onnx.ModelProto | None, data_file: Path | None = None) -> list[Piece]:
    """The bytes of the model's file. Serializing it whole would hold three more copies of the weights."""
    weights = model.graph.initializers
    large = {name: t for name, value in weights.items() if (t := value.const_value) and _is_own_piece(t)}
    for name, tensor in large.items():  # let onnx-ir serialize these tensors without their data
        header = onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy())
        weights[name].const_value = ir.serde.TensorProtoTensor(header)
    proto = to_proto(model, extras)
    for name, tensor in large.items():
        weights[name].const_value = tensor
    if data_file:
        external = external_tensors(list(graphs_of(proto.graph)))
        relocate(external, [data_file] * len(external))
    stored: list[Piece] = []
    for each in proto.graph.initializer:
        data = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [large[each.name]]) if each.name in large else []
        stored += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [each.SerializeToString(), *data])
    proto.graph.ClearField("initializer")
    graph = [proto.graph.SerializeToString(), *stored]
    proto.ClearField("graph")
    pieces = [proto.SerializeToString(), *_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)]
    return list(_with_small_ones_joined(pieces))


def length(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def raw_data(piece: Piece) -> bytes | memoryview:
    if isinstance(piece, bytes):
        return piece
    if isinstance(piece, ir.Tensor | ir.LazyTensor) and piece.dtype in PRECISION_OF:  # an array, so no need to copy
        return np.ascontiguousarray(array := piece.numpy(), array.dtype.newbyteorder("<")).ravel().view(np.uint8).data
    if len(data := piece.tobytes()) != piece.nbytes:
        raise BadInput(f"the data of tensor '{piece.name}' does not match its type and shape")
    return data


def _is_own_piece(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, _KEPT_WHOLE) or tensor.doc_string or tensor.metadata_props:
        return False
    return tensor.dtype.is_floating_point() and tensor.nbytes >= wire.LARGE_BYTES


def _with_small_ones_joined(pieces: list[Piece]) -> Iterator[Piece]:
    """Each piece is handed to the thread that hashes it, which is slow for thousands of small ones."""
    for is_small, run in groupby(pieces, lambda piece: isinstance(piece, bytes) and len(piece) < wire.LARGE_BYTES):
        if is_small:
            yield b"".join(cast(Iterator[bytes], run))
        else:
            yield from run


def _field(number: int, content: list[Piece]) -> list[Piece]:
    return [wire.header(number, length(content)), *content]


def to_proto(model: ir.Model, extras: onnx.ModelProto | None) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise BadInput(f"the model is damaged: {root_cause(error)}") from None
    if extras:
        put_back(proto, extras)
    return proto
