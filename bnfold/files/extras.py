"""The parts of a model that onnx-ir would drop, reject or add between loading and saving."""

import onnx
import onnx_ir as ir

from bnfold.files.structure import Body, Malformed


def set_aside(proto: onnx.ModelProto, graphs: list[Body]) -> onnx.ModelProto:
    """Take out map types, sparse initializers and training graphs, on which onnx-ir raises or which it drops."""
    graph = proto.graph
    if any(getattr(inner, "sparse_initializer", None) for inner in graphs[1:]):
        raise Malformed("sparse initializers inside a subgraph are not supported")
    if any(
        onnx.TensorProto.EXTERNAL in (t.values.data_location, t.indices.data_location) for t in graph.sparse_initializer
    ):
        raise Malformed("sparse initializers with external data are not supported")
    inputs = {info.name: info for info in graph.input}
    for info in graph.output:  # for an input that is also an output, onnx-ir would keep only the output's type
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


def put_back(proto: onnx.ModelProto, extras: onnx.ModelProto) -> None:
    proto.graph.sparse_initializer.extend(extras.graph.sparse_initializer)
    for field in ("input", "output"):
        originals = {info.name: info for info in getattr(extras.graph, field)}
        for info in getattr(proto.graph, field):
            info.CopyFrom(originals.get(info.name, info))
    proto.graph.value_info.extend(extras.graph.value_info)


def drop_invented_value_info(model: ir.Model, graphs: list[Body]) -> None:
    """onnx-ir gives each initializer a type and shape, and would save them as `value_info` that the file lacked."""
    declared = {info.name for graph in graphs for info in graph.value_info}
    for graph in model.graphs() if len(graphs) > 1 else [model.graph]:
        for value in graph.initializers.values():
            if not (value.name in declared or value.is_graph_input() or value.is_graph_output()):
                value.type = value.shape = None


def _holds_map(kind: onnx.TypeProto) -> bool:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    return kind.HasField("map_type")
