"""Just enough of protobuf's wire format to read and write large weights without the copies that protobuf makes."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import onnx

from bnfold.algebra.affine import Array

LARGE_BYTES = 2**14

_VARINT, _DELIMITED = 0, 2  # wire types
_LONGEST_VARINT = 10
_MOST_FIELDS = 2**20  # to scan in one message; the rest is left to protobuf, which is faster
_FLOATS: dict[int, str] = {
    onnx.TensorProto.FLOAT: "<f4",
    onnx.TensorProto.FLOAT16: "<f2",
    onnx.TensorProto.DOUBLE: "<f8",
}
_GRAPH, _INITIALIZER = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER


class Parsed(NamedTuple):
    proto: onnx.ModelProto
    weights: dict[str, Array]  # views into the file, for the initializers that `proto` holds without their data

    def whole(self) -> onnx.ModelProto:
        """A copy with its weights inside."""
        model = deepcopy(self.proto)
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in self.weights):
            tensor.raw_data = self.weights[tensor.name].tobytes()
        return model


def parse(data: bytes | memoryview) -> Parsed:
    """Take the large weights out, and let protobuf parse the rest. Raises its DecodeError."""
    weights: dict[str, Array] = {}

    def tensor(content: memoryview) -> bytes:
        parts = list(_split(content, _RAW_DATA))
        stored = onnx.TensorProto.FromString(rest := b"".join(parts[::2]))
        if len(parts) != 3 or not _is_plain(stored, len(parts[1])):
            return bytes(content)
        weights[stored.name] = np.frombuffer(parts[1].toreadonly(), _FLOATS[stored.data_type]).reshape(stored.dims[:])
        return rest

    def graph(content: memoryview) -> bytes:
        return _with_fields_changed(content, _INITIALIZER, tensor)

    proto = onnx.ModelProto.FromString(_with_fields_changed(memoryview(data), _GRAPH, graph))
    if sum(each.name in weights for each in proto.graph.initializer) > len(weights):  # a name is used twice
        return Parsed(onnx.ModelProto.FromString(data), {})  # type: ignore[arg-type]
    return Parsed(proto, weights)


def header(number: int, size: int) -> bytes:
    """What comes before a length-delimited field's content: its tag, and its length in groups of seven bits."""
    encoded = [number << 3 | _DELIMITED]
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


def _with_fields_changed(message: memoryview, number: int, change: Callable[[memoryview], bytes]) -> bytes:
    parts = enumerate(_split(message, number))
    return b"".join(header(number, len(new := change(part))) + new if n % 2 else part for n, part in parts)


def _is_plain(tensor: onnx.TensorProto, size: int) -> bool:
    fields = {field.name for field, _ in tensor.ListFields()} - {"data_location"}
    if fields != {"dims", "data_type", "name"} or tensor.data_location or tensor.data_type not in _FLOATS:
        return False
    is_sized = min(tensor.dims) > 0 and len(tensor.dims) <= 32  # numpy's limit in some of its functions
    return is_sized and math.prod(tensor.dims) * np.dtype(_FLOATS[tensor.data_type]).itemsize == size


def _split(message: memoryview, number: int) -> Iterator[memoryview]:
    """Split a message at the large fields with this number. Odd parts are their contents, and even parts the rest."""
    start = position = 0
    for _ in range(_MOST_FIELDS):
        tag, content = _varint(message, position)
        size, content = _varint(message, content)
        end = content + size * (tag & 7 == _DELIMITED)
        if tag & 7 not in (_VARINT, _DELIMITED) or end > len(message):
            break
        if size >= LARGE_BYTES and tag == number << 3 | _DELIMITED:
            yield from (message[start:position], message[content:end])
            start = end
        position = end
    yield message[start:]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    """A number and the position after it, which is past the end if there is no number."""
    if position < len(message) and (byte := message[position]) < 0x80:
        return byte, position + 1
    number = 0
    for index, byte in enumerate(message[position : position + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    return 0, len(message) + 1
