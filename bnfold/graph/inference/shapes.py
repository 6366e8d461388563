"""The types and shapes of a node's outputs, by onnx's own inference, and of a layer's input, by its weights."""

import math
from collections.abc import Sequence
from functools import lru_cache

import onnx
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, Shape, unknown
from bnfold.graph.inference.corrections import CORRECTIONS, Question
from bnfold.graph.inference.evaluator import Signature
from bnfold.graph.nodes import BATCHNORM, attribute, op
from bnfold.graph.operators import Tag, has
from bnfold.graph.shapes import Info, meet

# Dynamic dimensions are numbered in order of appearance, so that repeated blocks hit the same cache entry.
_Numbered = tuple[int, tuple[int | str | None, ...] | None]
_Data = tuple[tuple[int, ...], bytes]

_type_proto = lru_cache(1024)(onnx.helper.make_tensor_type_proto)


class Invalid(Exception):
    """The node does not follow its operator's specification, so nothing can be assumed about it."""


def infer(opset: int, node: ir.Node, inputs: Sequence[Info | None], data: Sequence[Array | None]) -> list[Info]:
    """`data` holds the contents of the inputs that may decide a shape."""
    names: dict[Dim, str] = {}
    # Where the result has the shape of the operands, their sizes can be numbered too, and one answer serves for all.
    keeps_shape = has(node, Tag.ELEMENTWISE) and len({info.shape for info in inputs if info} - {()}) == 1
    largest = 1 if keeps_shape or op(node) == BATCHNORM else math.inf

    def number(shape: Shape | None) -> tuple[int | str, ...] | None:
        if shape is None:
            return None
        return tuple(
            [d if isinstance(d, int) and d <= largest else names.setdefault(d, str(len(names))) for d in shape]
        )

    def restore(dims: tuple[int | str | None, ...] | None) -> Shape | None:
        return None if dims is None else tuple([d if isinstance(d, int) else sizes.get(d) or unknown() for d in dims])

    if node.op_type == "Range":  # onnxruntime takes a vector of one for a scalar, and so do the functions of onnx
        data = [a.reshape(()) if a is not None and a.size == 1 else a for a in data]
    numbered = tuple([info and (info.dtype, number(info.shape)) for info in inputs])
    contents = tuple([None if a is None or a.dtype == object else (a.shape, a.tobytes()) for a in data])
    answers = _ask_onnx(opset, Signature.of(node), numbered, contents)
    sizes: dict[int | str | None, Dim] = {name: dim for dim, name in names.items()}
    outputs = [Info(ir.DataType(dtype), restore(dims)) for dtype, dims in answers]
    if (correct := CORRECTIONS.get(node.op_type)) and outputs[0].dtype:
        try:
            shape = correct(
                Question(
                    node, [info.shape if info else None for info in inputs], [*data, *[None] * 4], outputs[0].shape
                )
            )
        except (IndexError, ValueError) as error:  # onnx checks settings only where it knows them all
            raise Invalid(f"its settings do not suit its input: {error}") from None
        outputs = [Info(info.dtype, shape) for info in outputs]
    if has(node, Tag.RECURRENT) and inputs[0]:  # their first output may be left out
        outputs[0] = outputs[0]._replace(dtype=inputs[0].dtype)
    return outputs


@lru_cache(4096)
def _ask_onnx(
    opset: int, operator: Signature, inputs: tuple[_Numbered | None, ...], contents: tuple[_Data | None, ...]
) -> list[_Numbered]:
    try:
        node, types, tensors = operator.proto(inputs), {}, {}
        for name, info, content in zip(node.input, inputs, contents, strict=True):
            if info:
                types[name] = _type_proto(*info)
            if info and content:
                tensors[name] = onnx.TensorProto(data_type=info[0], dims=content[0], raw_data=content[1])
        if all(info is None or info[0] for info in inputs):
            schema, imports = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, tensors, opset_imports=imports)
        else:  # with a type unknown, only the node's form can be checked
            context, found = onnx.checker.C.CheckerContext(), {}
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
            onnx.checker.check_node(node, context)
    except Exception as error:  # onnx's C++ errors arrive under many unrelated types
        raise Invalid(str(error)) from None
    found.pop("", None)  # an output that is left out
    return [_number(found.get(name, onnx.TypeProto()).tensor_type) for name in node.output]


def _number(kind: onnx.TypeProto.Tensor) -> _Numbered:
    dims = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in kind.shape.dim)
    return kind.elem_type, tuple(dims) if kind.HasField("shape") else None


def output_axis(node: ir.Node) -> int:
    """Which of the first two axes of a layer's stored weights runs over its output channels."""
    return 0 if node.op_type == "Conv" or has(node, Tag.RECURRENT) or attribute(node, "transB") else 1


def demanded(node: ir.Node, weight: Info, info: Info) -> Info:
    """`info` with what a layer or BatchNorm demands of its input, going by its first parameter."""
    dims, shape, groups = weight.shape or (), info.shape, attribute(node, "group", 1)

    def channels(dims: Sequence[Dim]) -> Dim:
        """The first axis holds all the groups, and the second one of them."""
        return dims[0] if output_axis(node) else dims[1] * groups

    demand: Sequence[Dim | None]
    match op(node) if isinstance(groups, int) and groups > 0 else "":
        case "Conv" | "ConvTranspose" if len(dims) > 2:
            demand = [None, channels(dims), *[None] * len(dims[2:])]
        case "Gemm" if len(dims) == 2:
            demand = [None, channels(dims)][:: -1 if attribute(node, "transA") else 1]
        case "MatMul" if len(dims) > 1 and shape:
            demand = [*[None] * len(shape[1:]), channels(dims[-2:])]
        case "BatchNormalization" if len(dims) == 1 and shape:
            return Info(info.dtype, meet(shape, [None, dims[0], *[None] * len(shape[2:])]))
        case _:
            return info
    return Info(info.dtype or weight.dtype, meet(tuple(unknown() for _ in demand) if shape is None else shape, demand))
