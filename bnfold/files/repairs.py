"""Files that onnxruntime runs only with its optimizer on, which verification turns off."""

from dataclasses import replace

from bnfold.files.load import Document, reopen
from bnfold.files.structure import graphs_of
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM, all_nodes, attribute, op
from bnfold.graph.ops.batchnorm import is_per_position


def runnable(document: Document) -> Document:
    """MXNet writes spatial=0 on BatchNorms that have one number for each channel. Returns them with spatial=1."""
    marked = [node for node in all_nodes(document.model) if op(node) == BATCHNORM and attribute(node, "spatial") == 0]
    if not marked:
        return document
    analysis = Analysis(document.model)
    ordinary = {value.name for node in marked if not is_per_position(analysis, node) for value in node.outputs[:1]}
    if not ordinary:
        return document
    proto = document.file.proto()
    for graph in graphs_of(proto.graph, *proto.functions):
        for node in graph.node:
            for setting in node.attribute:
                if setting.name == "spatial" and ordinary.intersection(node.output):
                    setting.i = 1
    return reopen(replace(document.file, source=proto.SerializeToString()))
