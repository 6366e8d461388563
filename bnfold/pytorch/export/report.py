"""Filling in the report as an export goes on."""

from dataclasses import replace

import onnx_ir as ir

from bnfold.graph.interface import fed_inputs
from bnfold.pytorch.export.checked_export import Exported
from bnfold.reports import ExportReport, FoldReport, Shape, VerifyReport


def with_graph(report: ExportReport, result: Exported) -> ExportReport:
    graph = result.model.graph
    return replace(
        report,
        notes=report.notes + result.notes,
        inputs={str(value.name): _shape(value) for value in fed_inputs(graph)},
        outputs={str(value.name): _shape(value) for value in graph.outputs},
        types={name: str(array.dtype) for name, array in (result.feeds[0] | result.expected[0]).items()},
        metadata=dict(result.model.metadata_props),
        opset=graph.opset_imports[""],
        batchnorms=sum(node.op_type == "BatchNormalization" for node in graph.all_nodes()),
    )


def _shape(value: ir.Value) -> Shape:
    dims = enumerate(value.shape or ())
    return tuple(size if isinstance(size, int) else size.value or ("?" if axis else "batch") for axis, size in dims)


def with_findings(report: ExportReport, findings: object) -> ExportReport | None:
    if isinstance(findings, VerifyReport):
        return replace(report, verification=findings)
    return replace(report, fold=findings) if isinstance(findings, FoldReport) else None
