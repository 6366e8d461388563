"""A model as protobuf: in memory, or in pieces that are written one at a time."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from bnfold import limits
from bnfold.errors import BadInput, root_cause
from bnfold.files import wire
from bnfold.files.external import external_tensors, relocate
from bnfold.files.extras import put_back
from bnfold.files.structure import graphs_of
from bnfold.graph.view import PRECISION_OF

Piece = bytes | ir.TensorProtocol  # a tensor stands for its raw data, which may not be computed yet


def weight_bytes(model: ir.Model) -> int:
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    return sum(tensor.nbytes for tensor in tensors if tensor and tensor.dtype != ir.DataType.STRING)


def fits_in_one_file(model: ir.Model) -> bool:
    return weight_bytes(model) <= limits.PROTOBUF_BYTES * 63 / 64  # the rest is room for the nodes


def in_memory(model: ir.Model, extras: onnx.ModelProto) -> onnx.ModelProto:
    """The model with all its weights inside."""
    if not fits_in_one_file(model):
        raise BadInput("the model is over 2 GiB, so it cannot be returned in memory: give an output path")
    return _to_proto(ir.external_data.load_to_model(model), extras)


def in_pieces(model: ir.Model, extras: onnx.ModelProto | None, data_file: Path | None = None) -> list[Piece]:
    """The bytes of the model's file. Serialising it whole would hold three more copies of the weights."""
    tensors = ((value, value.const_value) for value in model.graph.initializers.values())
    large = {value: tensor for value, tensor in tensors if tensor and _is_own_piece(tensor)}
    for value in large:
        value.const_value = None  # onnx-ir then writes all about the initializer but the tensor
    proto = _to_proto(model, extras)
    if data_file:
        external = external_tensors(list(graphs_of(proto.graph)))
        relocate(external, [data_file] * len(external))
    graph: list[Piece] = [proto.graph.SerializeToString()]
    for value, tensor in large.items():
        value.const_value = tensor
        header = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        content = [header.SerializeToString(), *_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [tensor])]
        graph += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, content)
    proto.ClearField("graph")
    return [proto.SerializeToString(), *_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)]


def length(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def raw_data(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if isinstance(tensor, ir.Tensor | ir.LazyTensor) and tensor.dtype in PRECISION_OF:  # an array, so no need to copy
        return np.ascontiguousarray(array := tensor.numpy(), array.dtype.newbyteorder("<")).data
    if len(data := tensor.tobytes()) != tensor.nbytes:
        raise BadInput(f"the data of tensor '{tensor.name}' does not match its type and shape")
    return data


def _is_own_piece(tensor: ir.TensorProtocol) -> bool:
    is_plain = not (
        isinstance(tensor, ir.ExternalTensor | ir.StringTensor) or tensor.doc_string or tensor.metadata_props
    )
    return is_plain and tensor.dtype.is_floating_point() and tensor.nbytes >= wire.LARGE_BYTES


def _field(number: int, content: list[Piece]) -> list[Piece]:
    return [wire.header(number, length(content)), *content]


def _to_proto(model: ir.Model, extras: onnx.ModelProto | None) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise BadInput(f"the model is damaged: {root_cause(error)}") from None
    if extras:
        put_back(proto, extras)
    return proto
