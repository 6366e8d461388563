"""Just enough of protobuf's wire format to read and write large weights without the copies that protobuf makes."""

import math
from collections import Counter
from collections.abc import Iterator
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
    raw: list[memoryview | None] = []  # for each initializer

    def tensor(content: memoryview) -> bytes:
        parts = list(_split(content, _RAW_DATA)) if len(content) >= LARGE_BYTES else [content]
        raw.append(parts[-2] if parts[1:] else None)
        return b"".join(parts[::2])

    def graph(content: memoryview) -> bytes:
        parts = enumerate(_split(content, _INITIALIZER))
        return b"".join(_field(_INITIALIZER, tensor(part)) if n % 2 else part for n, part in parts)

    parts = enumerate(_split(memoryview(data), _GRAPH))
    proto = onnx.ModelProto.FromString(b"".join(_field(_GRAPH, graph(part)) if n % 2 else part for n, part in parts))
    if len(raw) != len(tensors := proto.graph.initializer):
        return Parsed(onnx.ModelProto.FromString(data), {})  # type: ignore[arg-type]
    names, weights = Counter(each.name for each in tensors), {}
    for each, view in zip(tensors, raw, strict=True):
        if view is not None and not each.HasField("raw_data"):
            if names[each.name] == 1 and _is_plain(each, len(view)):
                weights[each.name] = np.frombuffer(view.toreadonly(), _FLOATS[each.data_type]).reshape(each.dims[:])
            else:
                each.raw_data = bytes(view)
    return Parsed(proto, weights)


def header(number: int, size: int) -> bytes:
    """What comes before a length-delimited field's content: its tag, and its length in groups of seven bits."""
    groups = [size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([number << 3 | _DELIMITED, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def _field(number: int, content: bytes) -> bytes:
    return header(number, len(content)) + content


def _is_plain(tensor: onnx.TensorProto, size: int) -> bool:
    fields = {field.name for field, _ in tensor.ListFields()} - {"data_location"}
    if fields != {"dims", "data_type", "name"} or tensor.data_location or tensor.data_type not in _FLOATS:
        return False
    is_sized = min(tensor.dims) > 0 and len(tensor.dims) <= 32  # numpy's limit in some of its functions
    return is_sized and math.prod(tensor.dims) * np.dtype(_FLOATS[tensor.data_type]).itemsize == size


def _split(message: memoryview, number: int) -> Iterator[memoryview]:
    """Split a message at the fields with this number. Odd parts are their contents, even parts the bytes between."""
    start = position = 0
    for _ in range(_MOST_FIELDS):
        tag, content = _varint(message, position)
        size, content = _varint(message, content)
        end = content + size * (tag & 7 == _DELIMITED)
        if tag & 7 not in (_VARINT, _DELIMITED) or end > len(message):
            break
        if tag == number << 3 | _DELIMITED:
            yield from (message[start:position], message[content:end])
            start = end
        position = end
    yield message[start:]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    """A number and the position after it, which is past the end if there is no number."""
    number = 0
    for index, byte in enumerate(message[position : position + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    return 0, len(message) + 1
