"""Moving a model to a later opset, with onnx's converter."""

import onnx
import onnx_ir as ir

from bnfold.errors import BadInput, root_cause
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import all_nodes, describe, op
from bnfold.graph.preparing.adapters import Adapters

_LARGEST_SHOWN = 1024  # elements; the converter needs only the shapes of larger weights


def convert_opset(model: ir.Model, analysis: Analysis, opset: int) -> None:
    """In place. The model must have no functions, which the converter would leave as they are."""
    newest = onnx.defs.onnx_opset_version()
    if not analysis.opset <= opset <= newest:
        raise BadInput(f"--opset must be from {analysis.opset}, the model's own, to {newest}, the newest in onnx")
    if unknown := [node for node in all_nodes(model) if op(node) and not onnx.defs.has(node.op_type)]:
        raise BadInput(f"onnx cannot convert {describe(unknown[0])} to another opset, as it is no standard operator")
    imports = [onnx.helper.make_opsetid("", opset)]
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(imports))
    adapters = Adapters(model, analysis, opset)
    adapters.before_conversion()
    weights = _pose_as_inputs(model.graph)
    try:
        proto = onnx.version_converter.convert_version(ir.serde.serialize_model(model), opset)
    except Exception as error:  # onnx's C++ errors arrive under many unrelated types
        reason = root_cause(error).rpartition("failed: ")[2]
        raise BadInput(f"onnx cannot convert the model from opset {analysis.opset} to {opset}: {reason}") from None
    graph = ir.serde.deserialize_graph(proto.graph)
    _copy_metadata(model.graph, graph)
    stored = [value for value in graph.inputs if value.name in weights]
    graph.inputs[:] = [value for value in graph.inputs if value.name not in weights]
    for value in stored:
        value.const_value, value.type, value.shape = weights[value.name], None, None
        graph.register_initializer(value)
    graph.opset_imports.update({entry.domain: entry.version for entry in proto.opset_import})
    model.graph = graph
    adapters.after_conversion()


def _pose_as_inputs(graph: ir.Graph) -> dict[str | None, ir.TensorProtocol]:
    """Take the large weights out, so that they are neither read nor copied."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.size > _LARGEST_SHOWN and not value.is_graph_input():
            del graph.initializers[name]
            weights[value.name], value.const_value = tensor, None
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)
    return weights


def _copy_metadata(old: ir.Graph, new: ir.Graph) -> None:
    """The converter drops metadata, and writes value_info of its own, even for the outputs."""
    new.metadata_props.update(old.metadata_props)
    values = ir.convenience.create_value_mapping(old)
    for name, value in ir.convenience.create_value_mapping(new).items():
        before = values.get(name, ir.Value())
        value.type, value.shape, value.doc_string = before.type, before.shape, before.doc_string
        value.metadata_props.update(before.metadata_props)
        if (node := value.producer()) is not None and (source := before.producer()) is not None:
            node.metadata_props.update(source.metadata_props)
