"""The file's notes on inner tensors (`value_info`). onnxruntime's optimizer believes them, however stale they are."""

import onnx_ir as ir

from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import all_nodes


def derive_notes(model: ir.Model, analysis: Analysis) -> None:
    """Replace each noted shape with what follows from the graph's inputs."""
    for node in all_nodes(model):
        for value in node.outputs:
            if value.shape is not None and not value.is_graph_output():
                dims = analysis.shape(value)
                value.shape = None if dims is None else ir.Shape([d if isinstance(d, int) else None for d in dims])
