"""The model that a result must equal: the user's, with the input shapes and the preprocessing that they ask for."""

import logging
from dataclasses import dataclass

import onnx_ir as ir

from bnfold.check.baseline import Checking
from bnfold.commands.preprocessing import preprocessed
from bnfold.commands.shapes import reshaped
from bnfold.errors import BadInput
from bnfold.files.load import Document, ModelLike
from bnfold.files.provenance import Provenance
from bnfold.files.repairs import runnable
from bnfold.graph.cost import count_parameters
from bnfold.graph.nodes import count_nodes
from bnfold.reports.fold import Census
from bnfold.rewrite.options import Options

_log = logging.getLogger("bnfold")


@dataclass(frozen=True)
class Original:
    document: Document
    census: Census  # of the user's file, before anything was added to it
    notes: tuple[str, ...] = ()


def read_original(
    provenance: Provenance, model: ModelLike, options: Options, checking: Checking | None = None
) -> Original:
    _log.info("reading the model")
    document = runnable(provenance.load(model))
    if document.extras.training_info:
        raise BadInput(f"{document.file.name} has training graphs, which a fold would break; export it for inference")
    census = census_of(document.model, document.file.size)
    document, notes = reshaped(document, options.set_shape, checking)
    return Original(preprocessed(document, options).document, census, tuple(notes))


def census_of(model: ir.Model, size: int) -> Census:
    """All but the BatchNorms and the multiplications, which only rewriting counts."""
    return Census(0, count_nodes(model), size, parameters=count_parameters(model))
