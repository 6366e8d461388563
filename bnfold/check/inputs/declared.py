"""What a model says about its inputs."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from bnfold.check.user_inputs import Input, Unnamed
from bnfold.errors import CouldNotVerify
from bnfold.graph.analysis import Analysis

BATCH = Unnamed("", 0)
_NAMELESS = ("", "?", "none", "-1")


def describe(values: Mapping[str, ir.Value], analysis: Analysis) -> dict[str, Input]:
    """An open first size is the batch's, unless its name stands on a later axis too."""
    inner_names = {str(dim) for value in values.values() for dim in list(value.shape or ())[1:]}
    return {name: _describe(value, analysis, inner_names) for name, value in values.items()}


def _describe(value: ir.Value, analysis: Analysis, inner_names: set[str]) -> Input:
    dtype, shape = analysis.info(value)
    if not dtype:
        raise CouldNotVerify(f"the input '{value.name}' is not a tensor, and only tensors can be fed")
    dims: list[int | str | Unnamed] = []
    for axis, dim in enumerate(shape or ()):
        name = str(value.shape[axis]) if value.shape is not None else ""
        if name == "0":  # onnxruntime accepts only an empty tensor here, such as a cache with nothing in it yet
            dims.append(0)
            continue
        is_named = name.lower() not in _NAMELESS and (axis or name in inner_names)
        unnamed = Unnamed(str(value.name), axis) if axis else BATCH
        dims.append(dim if isinstance(dim, int) else name if is_named else unnamed)
    return Input(dtype.numpy(), None if shape is None else tuple(dims))


def with_rank(name: str, spec: Input) -> Input:
    return replace(spec, dims=(BATCH, Unnamed(name, 1))) if spec.dims is None else spec
