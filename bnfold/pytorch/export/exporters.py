"""PyTorch's two ONNX exporters, made to give the same kind of graph: readable, and with its BatchNorms intact."""

import io
import re
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.export.inputs import Input
from bnfold.pytorch.export.output_shapes import declare_output_shapes
from bnfold.pytorch.export.outputs import named_tensors
from bnfold.pytorch.export.samples import Sample
from bnfold.pytorch.export.value_reads import ValueReads
from bnfold.pytorch.signature import Signature

DEFAULT_OPSET = 18

_FOLLOWS_VALUES = (
    "it reads values computed from its input in Python, and a trace keeps only the path that one sample takes. "
    "Export it from torch.jit.script, or if every input takes that path, as through an assert, add --one-path"
)

Exporter = Callable[[nn.Module, list[Input], Sample, int], ir.Model]


class _Flat(nn.Module):
    """A module that takes and gives plain tuples of tensors, which is what both exporters handle best."""

    def __init__(self, module: nn.Module, sample: Sample, may_read: bool = True) -> None:
        super().__init__()
        self.bnfold_root = module
        self.training = False
        self._signature, self._may_read = Signature(module), may_read
        self._names, self._places = list(sample.inputs), list(sample.places.values())

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with nullcontext() if self._may_read else ValueReads(tensors) as reads:
            result = self._signature.call(dict(zip(self._names, tensors, strict=True)))
        if reads and reads.happened:
            raise ValueError(_FOLLOWS_VALUES)
        outputs = list(named_tensors(result).values())
        return tuple(outputs[place] for place in self._places)


def exporters_for(checkpoint: Checkpoint, opset: int, one_path: bool, scratch: Path) -> list[Exporter]:
    """Those that apply, best first. The tracer is several times as fast; dynamo knows more operators and shapes."""
    trace = partial(_trace, path=scratch / "traced.onnx", may_read=one_path)
    opsets: dict[Exporter, range] = {trace: range(7, 21), _dynamo: range(18, 24)}
    if checkpoint.is_captured:  # only the tracer reads TorchScript, and only dynamo a program
        del opsets[trace if checkpoint.program else _dynamo]
    if not (usable := [exporter for exporter in opsets if opset in opsets[exporter]]):
        known = [number for numbers in opsets.values() for number in numbers]
        raise BadInput(f"PyTorch cannot write this model in opset {opset}: --opset takes {min(known)} to {max(known)}")
    return usable


def to_onnx(
    exporter: Exporter, checkpoint: Checkpoint, inputs: list[Input], samples: list[Sample], opset: int
) -> ir.Model:
    # Exporters specialize on sizes of 1. In the second sample, no dynamic dimension is 1.
    sample, what = samples[1], f"PyTorch cannot export {checkpoint.architecture} to opset {opset}"
    # When they fail, both print the whole graph: dynamo to stderr, and the tracer from C++ to the real stdout.
    with blaming(what), torch.no_grad(), redirect_stderr(io.StringIO()), patch.object(torch._C, "_jit_onnx_log"):
        model = exporter(checkpoint.module, inputs, sample, opset)
    if (written := model.opset_imports[""]) != opset:
        raise BadInput(f"{what}: it wrote opset {written} instead")
    _keep_outputs(model, list(sample.outputs), what)
    _drop_exporter_details(model)
    declare_output_shapes(model, samples)
    if not checkpoint.conventions.names_the_batch_dimension and all(set(_dynamic_axes(item)) <= {0} for item in inputs):
        _drop_dimension_names(model.graph)
    return model


def _dynamic_axes(item: Input) -> dict[int, str]:
    return {axis: size for axis, size in enumerate(item.shape) if isinstance(size, str)}


def _arguments(sample: Sample) -> tuple[Tensor, ...]:
    return tuple(tensor.clone() for tensor in sample.inputs.values())


def _trace(module: nn.Module, inputs: list[Input], sample: Sample, opset: int, path: Path, may_read: bool) -> ir.Model:
    """A large model's weights stay in files beside `path`."""
    names = list(sample.outputs)
    if isinstance(module, torch.jit.ScriptModule):  # it cannot be wrapped, so it gives all its outputs
        chosen = {place: name for name, place in sample.places.items()}
        names = [chosen.get(place, f"unused output {place}") for place in range(max(chosen) + 1)]
    else:
        module = _Flat(module, sample, may_read)
    torch.onnx.export(
        module,
        _arguments(sample),
        str(path),
        dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE,  # with EVAL, it folds BatchNorm itself
        opset_version=opset,
        input_names=list(sample.inputs),
        output_names=names,
        dynamic_axes={item.name: _dynamic_axes(item) for item in inputs},
    )
    return ir.load(path)


def _dynamo(module: nn.Module, inputs: list[Input], sample: Sample, opset: int) -> ir.Model:
    from onnxscript import optimizer  # imported late, since it takes a second and most exports do not need it

    program: Any = torch.onnx.export(
        _Flat(module, sample),
        _arguments(sample),
        dynamo=True,
        optimize=False,  # or it folds BatchNorm itself
        verbose=False,
        opset_version=opset,
        input_names=list(sample.inputs),
        output_names=list(sample.outputs),
        dynamic_shapes=(tuple(map(_dynamic_axes, inputs)),),
    )
    model: ir.Model = program.model
    optimizer.inline(model)
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    return model


def _keep_outputs(model: ir.Model, names: list[str], what: str) -> None:
    written = {value.name: value for value in model.graph.outputs}
    if lost := [name for name in names if name not in written]:
        raise BadInput(f"{what}: it leaves out the output '{lost[0]}'")
    if list(written) != names:
        model.graph.outputs.clear()
        model.graph.outputs.extend(written[name] for name in names)
        passes.RemoveUnusedNodesPass()(model)


def _drop_dimension_names(graph: ir.Graph) -> None:
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])


def _drop_exporter_details(model: ir.Model) -> None:
    """Remove the wrapper module from all names, and the metadata, whose stack traces show the user's paths."""
    passes.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        named: list[ir.Node | ir.Value] = [*graph, *values]
        for item in named:
            item.metadata_props.clear()
            item.name = item.name and re.sub(r"bnfold_root[/._]", "", item.name)
    passes.NameFixPass()(model)
