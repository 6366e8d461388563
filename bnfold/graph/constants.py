"""The operators behind which constants hide, evaluated with numpy.

Small integer tensors may hold open sizes, as arrays of objects: that is how computed shapes are followed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, Open, ratio, unknown

# Takes the attributes, the output's shape and the inputs. The caller casts the result to the output's type.
Evaluator = Callable[..., Any]
Attributes = dict[str, Any]

RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})


def read_tensor(tensor: ir.TensorProtocol) -> Array:
    if isinstance(tensor, ir.ExternalTensor):  # a copy, so that no file stays open
        tensor = ir.external_data.convert_tensors_from_external([tensor])[0]
    return tensor.numpy()


def stored_in(node: ir.Node) -> ir.TensorProtocol | None:
    """The numbers in a Constant node."""
    for name, attr in node.attributes.items():
        if attr.type == ir.AttributeType.TENSOR:
            return attr.value  # type: ignore[no-any-return]
        if attr.value is not None and name.startswith(("value_int", "value_float")):
            return ir.Tensor(np.array(attr.value, np.int64 if "int" in name else np.float32))
    return None


def slices(attributes: Attributes, *bounds: Array | None) -> dict[int, slice]:
    """What a Slice node takes along each axis that it names."""
    given = [*bounds] if bounds else [attributes.get(name) for name in ("starts", "ends", "axes")]
    starts, ends, axes, steps = (None if b is None else np.ravel(b).tolist() for b in [*given, None, None][:4])
    assert starts is not None and ends is not None
    parts = map(slice, starts, ends, steps or [1] * len(starts))
    return dict(zip(axes or range(len(starts)), parts, strict=True))


def _slice(attributes: Attributes, shape: tuple[int, ...], x: Array, *bounds: Array | None) -> Array:
    index = [slice(None)] * x.ndim
    for axis, part in slices(attributes, *bounds).items():
        index[axis] = part
    return x[tuple(index)]


def _fill(attributes: Attributes, shape: tuple[int, ...], _: Array) -> Array:
    return np.broadcast_to(read_tensor(attributes["value"]).reshape(()) if "value" in attributes else 0, shape)


def _divide(a: Array, b: Array) -> Any:
    return np.sign(a) * np.sign(b) * (abs(a) // abs(b)) if a.dtype.kind in "iu" else a / b


def _arithmetic(
    on_numbers: Evaluator, on_open_sizes: Callable[[Dim, Dim], Dim | None] = lambda a, b: None
) -> Evaluator:
    def one(a: Dim, b: Dim) -> Dim:
        if isinstance(a, Open) or isinstance(b, Open):
            return unknown() if (result := on_open_sizes(a, b)) is None else result
        return int(on_numbers(np.array(a), np.array(b)))

    return lambda at, shape, a, b: (np.frompyfunc(one, 2, 1) if object in (a.dtype, b.dtype) else on_numbers)(a, b)


EVALUATORS: dict[str, Evaluator] = {
    **dict.fromkeys([*RESHAPES, "Identity", "Cast", "CastLike"], lambda at, shape, x, *_: x.reshape(shape)),
    "Transpose": lambda at, shape, x: x.transpose(at.get("perm")),
    "Concat": lambda at, shape, *parts: np.concatenate(parts, at["axis"]),
    "Gather": lambda at, shape, x, indices: x.take(indices, at.get("axis", 0)),
    "Slice": _slice,
    "Expand": lambda at, shape, x, _: np.broadcast_to(x, shape),
    "ConstantOfShape": _fill,
    "Add": _arithmetic(np.add),
    "Sub": _arithmetic(np.subtract),
    "Mul": _arithmetic(np.multiply, lambda a, b: a * b),
    "Div": _arithmetic(_divide, ratio),
    "Mod": lambda at, shape, a, b: _arithmetic(np.fmod if at.get("fmod") else np.mod)(at, shape, a, b),
    "Pow": lambda at, shape, a, b: np.power(a, b),
    "Neg": lambda at, shape, x: -x,
    "Sqrt": lambda at, shape, x: np.sqrt(x),
    "Reciprocal": lambda at, shape, x: 1 / x,
    "Equal": lambda at, shape, a, b: a.astype(np.float64) == b.astype(np.float64),
    "Where": lambda at, shape, condition, a, b: np.where(condition, a, b),
}
