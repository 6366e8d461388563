"""Runs one operator on arrays. onnxruntime does it, so that a constant is what the original would have computed."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.errors import root_cause

Kernel = Callable[[Sequence[Array | None]], list[Array]]
Types = tuple[ir.DataType | None, ...]

OLDEST_OPSET = 7  # that onnxruntime promises to run; before it, broadcasting worked differently too
_SILENT = 4  # every failure arrives as an exception too
_PLAIN = frozenset(ir.AttributeType[name] for name in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS"))


class Signature(NamedTuple):
    """An operator with its attributes. Repeated blocks have equal ones, so kernels and shapes can be cached."""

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


class CannotEvaluate(Exception):
    """The operator refuses these inputs."""


def can_return(dtype: ir.DataType) -> bool:
    """onnxruntime hands back only the types that numpy has by itself."""
    return dtype not in (ir.DataType.UNDEFINED, ir.DataType.STRING) and dtype.numpy().isbuiltin == 1


@lru_cache(256)
def find_kernel(opset: int, operator: Signature, types: Types) -> Kernel | None:
    """A function from inputs of any shape to the outputs that are asked for, if onnxruntime has one."""
    if opset < OLDEST_OPSET or any(dtype == ir.DataType.STRING or dtype.bitwidth < 8 for dtype in types if dtype):
        return None
    if operator.op_type == "Identity" and (kind := types[0]):  # exporters write one for each weight that they share
        return lambda inputs: [np.asarray(inputs[0], kind.numpy())]
    import onnxruntime as ort  # not at the top, since many models compute no constants

    node, helper = operator.proto(types), onnx.helper
    inputs = [
        helper.make_tensor_value_info(n, dtype, None) for n, dtype in zip(node.input, types, strict=True) if dtype
    ]
    graph = helper.make_graph([node], "constant", inputs, [onnx.ValueInfoProto(name=n) for n in node.output if n])
    # The model's own opset may be newer than onnxruntime, while the operator is not.
    version = max(onnx.defs.get_schema(node.op_type, opset).since_version, OLDEST_OPSET)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", version)])
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = _SILENT, 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception:  # onnxruntime's errors share no base class
        return None
    return partial(_run, session, node, types, ort.OrtValue.ortvalue_from_numpy_with_onnx_type)


def _run(
    session: Any, node: onnx.NodeProto, types: Types, wrap: Callable[[Array, int], Any], inputs: Sequence[Array | None]
) -> list[Array]:
    feeds = {
        name: np.asarray(array, dtype.numpy(), order="C")
        for name, dtype, array in zip(node.input, types, inputs, strict=True)
        if dtype
    }
    if node.op_type in ("Div", "Mod") and _traps(*feeds.values()):
        raise CannotEvaluate("the quotient is no whole number of its type")
    wrapped = {
        name: x if x.dtype.isbuiltin == 1 else wrap(x, ir.DataType.from_numpy(x.dtype)) for name, x in feeds.items()
    }
    try:
        return session.run(None, wrapped)  # type: ignore[no-any-return]
    except Exception as error:  # as above
        raise CannotEvaluate(root_cause(error)) from None


def _traps(top: Array, bottom: Array) -> bool:
    """Whether a division could end the process."""
    overflows = top.dtype.kind == "i" and (top == np.iinfo(top.dtype).min).any() and (bottom == -1).any()
    return bool(overflows or (top.dtype.kind in "iu" and not bottom.all()))
