"""The types and shapes of one node's outputs: onnx's own inference, helped where open sizes defeat it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, Open, Shape, product, ratio, unknown
from bnfold.graph.nodes import attribute, op


class Info(NamedTuple):
    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: Shape | None = None


class Invalid(Exception):
    """The node does not follow its operator's specification, so nothing can be assumed about it."""


# With open sizes numbered in order of appearance, a network's repeated blocks all ask the same question.
_Numbered = tuple[int, tuple[int | str | None, ...] | None]
_Data = tuple[tuple[int, ...], bytes]


def declared(value: ir.Value) -> Info:
    """What the file says. Every open size counts as its own, as files give different ones the same name."""
    if not isinstance(value.type, ir.TensorType):
        return Info()
    dims = None if value.shape is None else [d if isinstance(d, int) and d > 0 else unknown() for d in value.shape]
    return Info(value.type.dtype, None if dims is None else tuple(dims))


def rank_only(note: Info) -> Info:
    """The sizes that a file notes for an inner tensor go stale when an input is opened up."""
    return Info(note.dtype, note.shape and tuple(unknown() for _ in note.shape))


def with_symbols_of(old: Info, new: Info) -> Info:
    """Edits never change an open size, so it keeps the symbol by which other tensors know it."""
    if old.shape is None or new.shape is None or len(old.shape) != len(new.shape):
        return new
    pairs = zip(old.shape, new.shape, strict=True)
    return Info(
        new.dtype,
        tuple(a if isinstance(a, Open) and isinstance(b, Open) and a.factor == b.factor else b for a, b in pairs),
    )


def common(infos: list[Info]) -> Info:
    """What holds for whichever of some tensors is chosen."""
    shapes = [info.shape for info in infos if info.shape is not None]
    if not infos or len(shapes) < len(infos) or len(set(map(len, shapes))) > 1:
        return Info(infos[0].dtype) if infos else Info()
    return Info(infos[0].dtype, tuple(d[0] if len(set(d)) == 1 else unknown() for d in zip(*shapes, strict=True)))


def demanded(node: ir.Node, weight: Info, info: Info) -> Info:
    """`info` with what a layer or BatchNorm demands of its input, going by its first parameter."""
    dims, shape = weight.shape or (), info.shape
    demand: Sequence[Dim | None]
    match op(node):
        case "Conv" if len(dims) > 2 and isinstance(groups := attribute(node, "group", 1), int):
            demand = [None, dims[1] * groups, *[None] * len(dims[2:])]
        case "ConvTranspose" if len(dims) > 2:
            demand = [None, dims[0], *[None] * len(dims[2:])]
        case "Gemm" if len(dims) == 2:
            demand = [None, dims[bool(attribute(node, "transB"))]][:: -1 if attribute(node, "transA") else 1]
        case "MatMul" if len(dims) > 1 and shape:
            demand = [*[None] * len(shape[1:]), dims[-2]]
        case "BatchNormalization" if len(dims) == 1 and shape:
            return Info(info.dtype, _meet(shape, [None, dims[0], *[None] * len(shape[2:])]))
        case _:
            return info
    return Info(info.dtype or weight.dtype, _meet(tuple(unknown() for _ in demand) if shape is None else shape, demand))


def _meet(shape: Shape, demand: Sequence[Dim | None]) -> Shape:
    if len(shape) != len(demand):
        return shape
    return tuple(b if isinstance(a, Open) and isinstance(b, int) else a for a, b in zip(shape, demand, strict=True))


def inference(opset: int) -> Callable[[ir.Node, Sequence[Info | None], Sequence[Array | None]], list[Info]]:
    """A function from a node, its inputs' infos and the contents of the small ones, to its outputs' infos."""
    return partial(_infer, cache(partial(_ask_onnx, opset)))


def _infer(
    ask: Callable[..., list[_Numbered]], node: ir.Node, inputs: Sequence[Info | None], data: Sequence[Array | None]
) -> list[Info]:
    names: dict[Open, str] = {}

    def number(shape: Shape | None) -> tuple[int | str, ...] | None:
        if shape is None:
            return None
        return tuple([d if isinstance(d, int) else names.setdefault(d, str(len(names))) for d in shape])

    def restore(dims: tuple[int | str | None, ...] | None) -> Shape | None:
        return None if dims is None else tuple([d if isinstance(d, int) else sizes.get(d) or unknown() for d in dims])

    numbered = tuple([info and (info.dtype, number(info.shape)) for info in inputs])
    contents = tuple([None if a is None or a.dtype == object else (a.shape, a.tobytes()) for a in data])
    settings = tuple([(attr.name, attr.type, attr.value) for attr in node.attributes.data.values()])
    present = tuple([bool(output.name) for output in node.outputs])
    answers = ask(node.op_type, settings, numbered, contents, present)
    sizes: dict[int | str | None, Dim] = {name: dim for dim, name in names.items()}
    outputs = [Info(ir.DataType(dtype), restore(dims)) for dtype, dims in answers]
    if attribute(node, "ceil_mode") and (shape := outputs[0].shape):
        # Before opset 22, onnx counts a last window that starts in the padding, and runtimes do not.
        has_gaps = any(attribute(node, "pads", ())) or max(attribute(node, "strides") or [1]) > min(
            attribute(node, "kernel_shape")
        )
        outputs[0] = Info(outputs[0].dtype, (*shape[:2], *(unknown() if has_gaps else dim for dim in shape[2:])))
    if (helper := _HELPERS.get(node.op_type)) and (first := inputs[0]):
        outputs[0] = Info(outputs[0].dtype, helper(node, first.shape, [*data, None, None, None]) or outputs[0].shape)
    return outputs


def _ask_onnx(
    opset: int,
    op_type: str,
    settings: tuple[tuple[str, ir.AttributeType, Any], ...],
    inputs: tuple[_Numbered | None, ...],
    contents: tuple[_Data | None, ...],
    present: tuple[bool, ...],
) -> list[_Numbered]:
    input_names = [f"in{i}" if info else "" for i, info in enumerate(inputs)]
    output_names = [f"out{i}" if is_present else "" for i, is_present in enumerate(present)]
    try:
        node = onnx.NodeProto(op_type=op_type, input=input_names, output=output_names)
        node.attribute.extend(ir.serde.serialize_attribute(ir.Attr(*setting)) for setting in settings)
        types, tensors = {}, {}
        for name, info, content in zip(input_names, inputs, contents, strict=True):
            if info:
                types[name] = onnx.helper.make_tensor_type_proto(*info)
            if info and content:
                tensors[name] = onnx.TensorProto(data_type=info[0], dims=content[0], raw_data=content[1])
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op_type, opset),
            node,
            types,
            tensors,
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except Exception as error:  # onnx's C++ errors arrive under many unrelated types
        raise Invalid(str(error)) from None
    return [_number(found.get(name, onnx.TypeProto()).tensor_type) for name in output_names]


def _number(kind: onnx.TypeProto.Tensor) -> _Numbered:
    dims = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in kind.shape.dim)
    return kind.elem_type, tuple(dims) if kind.HasField("shape") else None


def _reshape(node: ir.Node, shape: Shape | None, data: list[Array | None]) -> Shape | None:
    if data[1] is None or data[1].ndim != 1:
        return None
    dims: list[Dim] = data[1].tolist()
    for axis, dim in enumerate(dims):
        if dim == 0 and not attribute(node, "allowzero"):
            dims[axis] = shape[axis] if axis < len(shape or ()) and shape else unknown()
    rest = shape is not None and ratio(product(shape), product(dim for dim in dims if dim != -1))
    return tuple(rest or unknown() if dim == -1 else dim for dim in dims)


def _flatten(node: ir.Node, shape: Shape | None, data: list[Array | None]) -> Shape | None:
    axis = attribute(node, "axis", 1)
    return (unknown(), unknown()) if shape is None else (product(shape[:axis]), product(shape[axis:]))


def _resize(node: ir.Node, shape: Shape | None, data: list[Array | None]) -> Shape | None:
    if data[3] is not None and data[3].size and not {"axes", "keep_aspect_ratio_policy"} & set(node.attributes):
        return tuple(data[3].ravel().tolist())
    return None


def _slice(node: ir.Node, shape: Shape | None, data: list[Array | None]) -> Shape | None:
    """Bounds that are computed at run time leave the other axes as they are."""
    if shape and data[3] is not None and any(bound is None or bound.dtype == object for bound in data[1:3]):
        axes = {axis % len(shape) for axis in np.ravel(data[3]).tolist()}
        return tuple(unknown() if axis in axes else dim for axis, dim in enumerate(shape))
    return None


_HELPERS: dict[str, Callable[[ir.Node, Shape | None, list[Array | None]], Shape | None]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Resize": _resize,
    "Slice": _slice,
}
