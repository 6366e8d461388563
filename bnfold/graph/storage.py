"""The tensors that a file holds, as initializers or in Constant nodes."""

import math

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.errors import BadInput
from bnfold.graph.nodes import op, roots, subgraphs
from bnfold.graph.shapes import Info

_FLOAT = ir.DataType.FLOAT


def info_of(tensor: ir.TensorProtocol) -> Info:
    if type(tensor) is ir.serde.TensorProtoTensor:  # it would build a Shape object for each question
        return Info(tensor.dtype, tuple(tensor.raw.dims))
    return Info(tensor.dtype, tuple(tensor.shape.numpy()))


def read_tensor(tensor: ir.TensorProtocol) -> Array:
    if type(tensor) is ir.LazyTensor:  # we compute it, so an error in it is not the file's
        return tensor.numpy()
    try:
        if type(tensor) is ir.serde.TensorProtoTensor and tensor.dtype == _FLOAT and (data := tensor.raw.raw_data):
            return np.frombuffer(data, "<f4").reshape(tensor.raw.dims[:])  # the usual case, with less overhead
        is_external = type(tensor) is ir.ExternalTensor  # then a copy is made, so that no file stays open
        return (ir.external_data.convert_tensors_from_external([tensor])[0] if is_external else tensor).numpy()
    except (AssertionError, TypeError, ValueError):
        raise BadInput(f"the data of tensor '{tensor.name}' does not match its type and shape") from None


def first_bytes(tensor: ir.TensorProtocol, elements: int) -> bytes:
    """The bytes of a tensor's first few numbers. The rest of an external one is not read."""
    if not isinstance(tensor, ir.ExternalTensor):
        return read_tensor(tensor).flat[:elements].tobytes()
    length = math.ceil(min(elements, tensor.size) * tensor.dtype.itemsize)
    return np.fromfile(tensor.path, np.uint8, length, offset=tensor.offset or 0).tobytes()


def every_graph(model: ir.Model) -> list[ir.Graph]:
    graphs = roots(model)
    for graph in graphs:
        graphs += (inner for node in graph for inner in subgraphs(node))
    return graphs


def stored_tensors(graph: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    """A graph's own initializers and Constant nodes, less the weights that callers can set."""
    found = {value: value.const_value for value in graph.initializers.values() if not value.is_graph_input()}
    found |= {node.outputs[0]: stored_in(node) for node in graph if op(node) == "Constant" and node.outputs}
    return {value: tensor for value, tensor in found.items() if tensor is not None}


def stored_in(node: ir.Node) -> ir.TensorProtocol | None:
    """The numbers in a Constant node."""
    for name, attr in node.attributes.items():
        if attr.type == ir.AttributeType.TENSOR:
            return attr.value  # type: ignore[no-any-return]
        if attr.value is not None and name.startswith(("value_int", "value_float")):
            return ir.Tensor(np.array(attr.value, np.int64 if "int" in name else np.float32))
    return None
