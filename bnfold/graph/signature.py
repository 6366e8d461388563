"""An operator with its attributes. Repeated blocks have equal ones, so what onnx says of one can be cached."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

_PLAIN = frozenset(ir.AttributeType[name] for name in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS"))


class Signature(NamedTuple):
    op_type: str
    settings: tuple[tuple[str, ir.AttributeType, Any], ...]  # tensors and types are serialized, to be compared
    outputs: tuple[bool, ...]  # which are asked for

    @classmethod
    def of(cls, node: ir.Node) -> "Signature":
        settings = [
            (name, attr.type, attr.value if attr.type in _PLAIN else _serialized(attr))
            for name, attr in sorted(node.attributes.data.items())
        ]
        return cls(node.op_type, tuple(settings), tuple([bool(output.name) for output in node.outputs]))

    def proto(self, inputs: Sequence[object]) -> onnx.NodeProto:
        """`inputs` holds None for each that is left out. The result is shared, so do not change it."""
        return _proto(self, tuple([given is not None for given in inputs]))


@lru_cache(1024)
def _proto(operator: Signature, inputs: tuple[bool, ...]) -> onnx.NodeProto:
    node = onnx.NodeProto(
        op_type=operator.op_type,
        input=[f"in{i}" if is_given else "" for i, is_given in enumerate(inputs)],
        output=[f"out{i}" if is_asked_for else "" for i, is_asked_for in enumerate(operator.outputs)],
    )
    for name, kind, value in operator.settings:
        if kind in _PLAIN:
            node.attribute.append(ir.serde.serialize_attribute(ir.Attr(name, kind, value)))
        else:
            node.attribute.add().ParseFromString(value)
    return node


def _serialized(attr: ir.Attr) -> bytes:
    proto = ir.serde.serialize_attribute(attr) if attr.value is not None else onnx.AttributeProto(name=attr.name)
    if proto.HasField("t"):
        proto.t.ClearField("name")
    return proto.SerializeToString()
