"""The float model that is to be quantized. It is never edited: each experiment is made on a `Copy`."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from bnfold.check.runtime import Runtime, Session
from bnfold.files.encode import in_memory
from bnfold.files.load import Document, ModelFile
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.editing.inserter import Inserter
from bnfold.graph.nodes import name_of, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import ModelView
from bnfold.quantization.channels import Channels
from bnfold.quantization.operations import find_operations
from bnfold.quantization.padding import pad_channels


class Subject:
    def __init__(self, document: Document, is_kept: Callable[[str], bool], runtime: Runtime) -> None:
        self.document, self.runtime, self.graph = document, runtime, document.model.graph
        editor = Editor(document.model, Analysis(document.model))
        origins = editor.origins
        spared = {origins[node].position for node in self.graph if is_kept(name_of(node))}
        self.view = ModelView(editor.analysis, origins, spared)
        pad_channels(self.view, editor, self.graph)
        self.channels = Channels(self.view, self.graph)
        self.operations = find_operations(self.view, self.graph, self.channels)

    def tensors(self) -> list[ir.Value]:
        """The inputs, and all that is computed, in order."""
        return [*self.graph.inputs, *(value for node in self.graph for value in node.outputs)]

    def obstacle(self, layer: ir.Node) -> str:
        """Why a layer cannot run in int8."""
        analysis = self.view.analysis
        if self.view.is_spared(layer):
            return "--keep asks for it"
        if layer.graph is not self.graph:
            return "inside a loop or a branch"
        if layer.op_type == "ConvTranspose":
            return "onnxruntime has no int8 ConvTranspose"
        if has(layer, Tag.RECURRENT):
            return "it is recurrent"
        if not analysis.is_constant(layer.inputs[1]):
            return "the weights are on the left" if analysis.is_constant(layer.inputs[0]) else "it has no weights"
        if (dtype := analysis.info(required(layer, 1)).dtype) != ir.DataType.FLOAT:
            return f"the type is {dtype.name.lower()}, and not float32"
        if layer in self.channels.layers:
            return "its values are too large or not finite"
        return "its shapes are unknown or unusual"


class Copy(Inserter):
    """A model that shares the subject's weights. `nodes` and `values` give the twin of each of the subject's."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject.document.model.clone(), "probe")
        self._subject = subject
        original, graph = subject.graph, self.model.graph
        self.nodes = dict(zip(original, graph, strict=True))
        self.values = dict(zip(original.inputs, graph.inputs, strict=True))
        self.values |= zip(original.initializers.values(), graph.initializers.values(), strict=True)
        for node, twin in self.nodes.items():
            self.values |= zip(node.outputs, twin.outputs, strict=True)
        for value in self.values.values():  # its shape is derived again wherever it is needed
            if value.producer() is not None and not value.is_graph_output():
                value.shape = None

    def open(self, outputs: Sequence[ir.Value]) -> Session:
        """A session that gives these tensors. The nodes may be in any order, since onnxruntime sorts them."""
        self.model.graph.outputs[:] = outputs
        return self._subject.runtime.open(self.file("the folded model"))

    def file(self, name: str) -> ModelFile:
        return ModelFile(name, in_memory(self.model, self._subject.document.extras))
