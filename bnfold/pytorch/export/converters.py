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

from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints.checkpoint import Checkpoint
from bnfold.pytorch.export.inputs import Input
from bnfold.pytorch.export.samples import Sample
from bnfold.pytorch.signature import Signature, named_outputs
from bnfold.pytorch.watching import InputWatch

DEFAULT_OPSET = 18

_FOLLOWS_VALUES = (
    "it reads values computed from its input in Python, and a trace keeps only the path that one sample takes. "
    "Export it from torch.jit.script, or if every input takes that path, as through an assert, add --one-path"
)

Converter = Callable[[nn.Module, list[Input], Sample, int, Path], ir.Model]


class _Flat(nn.Module):
    """A module that takes and gives plain tuples of tensors, which is what both exporters handle best."""

    def __init__(self, module: nn.Module, names: list[str], may_read: bool = True) -> None:
        super().__init__()
        self.bnfold_root = module
        self.training = False
        self._signature, self._names, self._may_read = Signature(module), names, may_read

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with nullcontext() if self._may_read else InputWatch(tensors) as watch:
            outputs = named_outputs(self._signature.call(dict(zip(self._names, tensors, strict=True))))
        if watch and watch.saw_read:
            raise ValueError(_FOLLOWS_VALUES)
        return tuple(outputs.values())


def converters_for(checkpoint: Checkpoint, opset: int, one_path: bool) -> list[Converter]:
    """Those that apply, best first. The tracer is several times as fast; dynamo knows more operators and shapes."""
    trace = partial(_trace, may_read=one_path)
    opsets: dict[Converter, range] = {trace: range(7, 21), _dynamo: range(18, 24)}
    if checkpoint.is_captured:  # each reads only its own kind of graph
        del opsets[trace if checkpoint.program else _dynamo]
    if not (usable := [converter for converter in opsets if opset in opsets[converter]]):
        known = [number for numbers in opsets.values() for number in numbers]
        raise BadInput(f"PyTorch cannot write this model in opset {opset}: --opset takes {min(known)} to {max(known)}")
    return usable


def to_onnx(
    converter: Converter, module: nn.Module, inputs: list[Input], samples: list[Sample], opset: int, scratch: Path
) -> ir.Model:
    """The model, whose weights may lie in `scratch`."""
    # Sizes of 1 get special treatment in a trace, and the second sample has none that is open.
    sample = samples[1]
    # When they fail, both print the whole graph: dynamo to stderr, and the tracer from C++ to the real stdout.
    with torch.no_grad(), redirect_stderr(io.StringIO()), patch.object(torch._C, "_jit_onnx_log"):
        model = converter(module, inputs, sample, opset, scratch)
    if (written := model.opset_imports[""]) != opset:
        raise ValueError(f"PyTorch wrote opset {written} instead of {opset}")
    _drop_exporter_details(model)
    _name_open_dimensions(model, samples)
    return model


def _open_axes(item: Input) -> dict[int, str]:
    return {axis: size for axis, size in enumerate(item.shape) if isinstance(size, str)}


def _arguments(sample: Sample) -> tuple[Tensor, ...]:
    return tuple(tensor.clone() for tensor in sample.inputs.values())


def _trace(
    module: nn.Module, inputs: list[Input], sample: Sample, opset: int, scratch: Path, may_read: bool
) -> ir.Model:
    names, path = list(sample.inputs), scratch / "traced.onnx"
    torch.onnx.export(
        module if isinstance(module, torch.jit.ScriptModule) else _Flat(module, names, may_read),
        _arguments(sample),
        str(path),
        dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE,  # with EVAL, it folds BatchNorm itself
        opset_version=opset,
        input_names=names,
        output_names=list(sample.outputs),
        dynamic_axes={item.name: _open_axes(item) for item in inputs},
    )
    return ir.load(path)


def _dynamo(module: nn.Module, inputs: list[Input], sample: Sample, opset: int, scratch: Path) -> ir.Model:
    from onnxscript import optimizer  # a second to import, which most exports need not spend

    program: Any = torch.onnx.export(
        _Flat(module, list(sample.inputs)),
        _arguments(sample),
        dynamo=True,
        optimize=False,  # or it folds BatchNorm itself
        verbose=False,
        opset_version=opset,
        input_names=list(sample.inputs),
        output_names=list(sample.outputs),
        dynamic_shapes=(tuple(map(_open_axes, inputs)),),
    )
    model: ir.Model = program.model
    optimizer.inline(model)
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    return model


def _drop_exporter_details(model: ir.Model) -> None:
    """The wrapper's name, and metadata: that has stack traces, with the user's paths."""
    passes.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        named: list[ir.Node | ir.Value] = [*graph, *values]
        for item in named:
            item.metadata_props.clear()
            item.name = item.name and re.sub(r"bnfold_root[/._]", "", item.name)
    passes.NameFixPass()(model)


def _name_open_dimensions(model: ir.Model, samples: list[Sample]) -> None:
    """Call an output's open dimension `batch` where that is what it is, and not `Gemm12_dim_0`."""
    words = {tuple(sample.sizes[word] for sample in samples): word for word in samples[0].sizes}
    for value in model.graph.outputs:
        shapes = [sample.outputs[value.name or ""].shape for sample in samples]
        if len(set(map(len, shapes))) > 1:
            continue  # squeeze() does that
        seen = list(zip(*shapes, strict=True))
        declared = value.shape if value.shape is not None and len(value.shape) == len(seen) else [None] * len(seen)
        value.shape = ir.Shape(
            [
                size if isinstance(size, int) and set(sizes) == {size} else words.get(sizes, f"{value.name}_{axis}")
                for axis, (size, sizes) in enumerate(zip(declared, seen, strict=True))
            ]
        )
