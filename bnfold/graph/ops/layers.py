"""Reading and writing linear layers.

A "projection" is an RNN, GRU or LSTM, or a MatMul whose first input is constant. It is not an ordinary layer, but its
weights can absorb a transform.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.combine import averaging
from bnfold.algebra.dims import Shape, fixed, unknown
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.precision import Precision
from bnfold.algebra.window import Taps, Transposition, Window
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.inference.shapes import output_axis
from bnfold.graph.nodes import attribute, op, operand, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops import low_precision
from bnfold.graph.ops.low_precision import is_low_precision, quantizer_of


def read_layer(analysis: Analysis, node: ir.Node) -> Linear:
    weight = required(node, 1)
    if quantizer := low_precision.quantizer_of(node):
        stored = low_precision.dequantized(analysis, quantizer)
    elif analysis.is_constant(weight):
        stored = analysis.recipe(weight)
    elif data_index(analysis, node):
        raise Blocked("has its weights on the left")
    else:
        source = (
            "an input of the graph" if (producer := weight.producer()) is None else f"the result of {producer.op_type}"
        )
        raise Blocked(f"has weights that are not constant, but {source}", Cause.VARIABLE)
    shape = fixed(analysis.shape(weight)) or ()
    groups = attribute(node, "group", 1)
    if len(shape) < 2 or (len(shape) == 2) == node.op_type.startswith("Conv") or min(groups, *shape) < 1:
        raise Blocked(f"has weights of shape {list(shape)}")
    if shape[0] % groups:
        raise Blocked("has weights that do not divide into its groups")
    grouped = (groups, shape[0] // groups, *shape[1:])
    if output_axis(node):
        view = (groups, grouped[2], grouped[1], *shape[2:])
        weights = Weights(lambda: stored().reshape(grouped).swapaxes(1, 2), view)
    else:
        weights = Weights(lambda: stored().reshape(grouped), grouped)
    bias = _read_bias(analysis, node, groups * weights.shape[1]) * attribute(node, "beta", 1.0)
    layer = Linear(weights, read_window(analysis, node, shape[2:]), bias)
    return replace(layer, out_scale=np.array([attribute(node, "alpha")])) if "alpha" in node.attributes else layer


def read_pool(analysis: Analysis, node: ir.Node) -> Linear:
    """An AveragePool as a layer, if it always divides by its number of taps."""
    if op(node) == "AveragePool" and not attribute(node, "ceil_mode"):
        window = read_window(analysis, node, attribute(node, "kernel_shape"))
        channels = (*(analysis.shape(required(node)) or ()), None, None)[1]
        counts_every_tap = attribute(node, "count_include_pad") or not window.is_padded
        # onnxruntime works out a pool's automatic padding as if it had no dilation.
        is_dilated = any(taps.dilation > 1 for taps in window.axes)
        is_in_doubt = is_dilated and attribute(node, "auto_pad", "NOTSET") != "NOTSET"
        if isinstance(channels, int) and counts_every_tap and window.is_explicit and not is_in_doubt:
            return averaging(channels, window)
    raise Blocked("is not a plain average")


def _read_bias(analysis: Analysis, node: ir.Node, channels: int) -> Array:
    if (value := operand(node, 2)) is None:
        return np.zeros(channels)
    if (bias := analysis.constant(value)) is None:
        kind = (
            "quantized, and would have to be rounded again" if low_precision.quantizer_of(node, 2) else "not constant"
        )
        raise Blocked(f"has a bias that is {kind}", Cause.VARIABLE)
    if bias.shape not in ((), (1,), (1, 1), (channels,), (1, channels)):
        raise Blocked("has a bias that is not one number for each channel")
    return np.zeros(channels) + bias.ravel()


def read_window(analysis: Analysis, node: ir.Node, kernel: tuple[int, ...]) -> Window:
    """The window of a convolution or a pool."""
    rank = len(kernel)
    strides, dilations = (attribute(node, name) or (1,) * rank for name in ("strides", "dilations"))
    mode = attribute(node, "auto_pad") or "NOTSET"
    pads = (mode == "NOTSET" and attribute(node, "pads")) or (0,) * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank) or min([1, *strides, *dilations]) < 1:
        raise Blocked("has strides, dilations or pads that do not suit its kernel")
    if min(pads, default=0) < 0 or mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Blocked("has padding that ONNX does not allow")
    window = Window(tuple(map(Taps, kernel, strides, dilations, pads[:rank], pads[rank:])))
    if node.op_type == "ConvTranspose":
        extra = Transposition(mode, attribute(node, "output_padding"), attribute(node, "output_shape"))
        is_plain = (
            window.is_pointwise
            and not window.is_padded
            and not any(extra.output_padding or ())
            and not extra.output_shape
        )
        return window if is_plain else replace(window, transposed=extra)
    if mode.startswith("SAME"):
        sizes = spatial_sizes(analysis.shape(required(node)), rank)
        axes = [taps.same_padded(size, mode == "SAME_UPPER") for taps, size in zip(window.axes, sizes, strict=True)]
        return Window(tuple(filter(None, axes))) if all(axes) else replace(window, auto_pad=mode)
    return window


def spatial_sizes(shape: Shape | None, rank: int) -> Shape:
    return shape[2:] if shape and len(shape) == rank + 2 else tuple(unknown() for _ in range(rank))


def needs_add(analysis: Analysis, node: ir.Node, layer: Linear) -> bool:
    """A MatMul has no bias. On a matrix it can become a Gemm, and otherwise an Add must follow it."""
    if node.op_type != "MatMul" or not layer.bias.any():
        return False
    is_plain = not data_index(analysis, node) and low_precision.quantizer_of(node) is None
    return not is_plain or len(analysis.shape(required(node)) or ()) != 2


def write_layer(editor: Editor, node: ir.Node, old: Linear | None, new: Linear, precision: Precision) -> None:
    """Store what differs from `old`, the layer that the node holds now."""
    if old is None or new.window != old.window or new.groups != old.groups:
        _write_window(editor, node, new)
    if old is None or new.weights is not old.weights or not new.has_scales_of(old):
        _write_weights(editor, node, new, precision)
    if old is not None and np.array_equal(new.bias, old.bias):
        return
    if has(node, Tag.RECURRENT):
        editor.set_array(node, 3, recurrent_bias(editor.analysis, node, new), precision)
    elif new.bias.any() or operand(node, 2):
        node.op_type = "Gemm" if node.op_type == "MatMul" else node.op_type
        node.attributes.pop("beta", None)
        editor.set_array(node, 2, new.bias, precision)


def _write_window(editor: Editor, node: ir.Node, layer: Linear) -> None:
    if not layer.window.axes or is_projection(editor.analysis, node):
        return
    settings: dict[str, object] = {}
    if layer.window.is_explicit:
        node.op_type = "Conv"
        kernel, strides, dilations, *_ = zip(*layer.window.axes, strict=True)
        settings = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": layer.window.pads}
        settings = dict.fromkeys(node.attributes) | settings
    editor.set_attributes(node, settings | {"group": layer.groups})


def _write_weights(editor: Editor, node: ir.Node, layer: Linear, precision: Precision) -> None:
    node.attributes.pop("alpha", None)
    if isinstance(layer.weights, low_precision.LowPrecision):
        return layer.weights.write(editor, node, layer, precision)
    axes = (1, 2) if output_axis(node) else (1, 1)
    groups, outputs, inputs, *kernel = layer.weights.shape
    rows, columns = (inputs, outputs) if output_axis(node) else (outputs, inputs)
    shape, index = (groups * rows, columns, *kernel), 1 - data_index(editor.analysis, node)
    if is_projection(editor.analysis, node):
        axes, shape = (1, 1), fixed(editor.analysis.shape(required(node, index))) or ()

    def compute() -> ir.TensorProtocol:
        return ir.Tensor(precision.rounded(layer.weights.read(), layer.factor()).swapaxes(*axes).reshape(shape))

    tensor = ir.LazyTensor(compute, ir.DataType.from_numpy(precision.dtype), ir.Shape(shape))
    editor.set_constant(node, index, tensor, tensor.numpy)


def data_index(analysis: Analysis, node: ir.Node) -> int:
    """Which of a layer's first two inputs is its data. The other is its weights."""
    is_left = op(node) == "MatMul" and analysis.is_constant(node.inputs[0])
    return int(is_left and not analysis.is_constant(node.inputs[1]) and quantizer_of(node) is None)


def weights_of(analysis: Analysis, node: ir.Node) -> ir.Value:
    return required(node, 1 - data_index(analysis, node))


def is_projection(analysis: Analysis, node: ir.Node) -> bool:
    return has(node, Tag.RECURRENT) or bool(data_index(analysis, node))


def read_projection(analysis: Analysis, node: ir.Node) -> Linear:
    """For a recurrent node, this is the part that applies to its input, for all gates and directions at once."""
    weight = weights_of(analysis, node)
    if not analysis.is_constant(weight):
        raise Blocked("has weights that are not constant", Cause.VARIABLE)
    stored, shape = analysis.recipe(weight), fixed(analysis.shape(weight)) or ()
    if len(shape) != (3 if has(node, Tag.RECURRENT) else 2) or 0 in shape:
        raise Blocked(f"has weights of shape {list(shape)}")
    if has(node, Tag.RECURRENT):
        view, window = (1, shape[0] * shape[1], shape[2]), Window(())
        return Linear(Weights(lambda: stored().reshape(view), view), window, _biases(analysis, node)[:, 0].ravel())
    if len(analysis.shape(required(node, 1)) or ()) < 2:
        raise Blocked("has an input that may be a vector", Cause.DYNAMIC)
    if is_low_precision(analysis, weight):
        raise Blocked("has low-precision weights on the left, which would make the file larger", Cause.LARGER)
    # It mixes rows, as a pointwise convolution along the last axis does.
    return Linear(Weights(lambda: stored()[None, ..., None], (1, *shape, 1)), Window((Taps(),)), np.zeros(shape[0]))


def recurrent_bias(analysis: Analysis, node: ir.Node, layer: Linear) -> Array:
    """The input B that a recurrent node needs to hold this layer."""
    biases = _biases(analysis, node)
    biases[:, 0] = layer.bias.reshape(len(biases), -1)
    return biases.reshape(len(biases), -1)


def _biases(analysis: Analysis, node: ir.Node) -> Array:
    """The input B as [direction, 2, gates]: the input biases Wb, then the recurrence biases Rb."""
    directions, gates, _ = fixed(analysis.shape(required(node, 1))) or ()
    if (value := operand(node, 3)) is None:
        return np.zeros((directions, 2, gates))
    if (biases := analysis.constant(value)) is None or biases.shape != (directions, 2 * gates):
        raise Blocked("has a bias that is not constant, or does not suit its weights", Cause.VARIABLE)
    return biases.astype(np.float64).reshape(directions, 2, gates)
