"""Declaring each dimension of an output: as a number if it is static, or by the input dimension that it follows."""

import onnx_ir as ir

from bnfold.graph.interface import fed_inputs
from bnfold.pytorch.export.samples import Sample

# Operators whose output shape depends on the values of some inputs, with the positions of those inputs.
_SIZED_BY = {
    **dict.fromkeys("Compress ConstantOfShape If Loop NonMaxSuppression NonZero Range Unique".split(), slice(0, None)),
    **dict.fromkeys("Expand Pad Reshape Resize Slice Split SplitToSequence Tile TopK Upsample".split(), slice(1, None)),
    "OneHot": slice(1, 2),
}


def declare_output_shapes(model: ir.Model, samples: list[Sample]) -> None:
    """Replace the exporters' shapes, in which every size that they cannot infer has a name such as `Gemm12_dim_0`."""
    symbols = {tuple(sample.sizes[symbol] for sample in samples): symbol for symbol in samples[0].sizes}
    unpredictable = _sized_by_values(model.graph)
    # An output's size may be a dynamic height or width divided by a stride, and so change only in steps. It counts as
    # static only if it is above 1 and stayed the same while the samples doubled the height and width.
    inner = {str(size) for value in fed_inputs(model.graph) for size in (value.shape or ())[1:]}
    strided = [sizes for sizes, symbol in symbols.items() if symbol in inner]
    has_doubled, least_fixed = all(max(sizes) >= 2 * min(sizes) for sizes in strided), 2 if strided else 1
    for value in model.graph.outputs:
        shapes = [sample.outputs[value.name or ""].shape for sample in samples]
        if len(set(map(len, shapes))) > 1:
            continue  # the rank varies, as after squeeze()
        seen = list(zip(*shapes, strict=True))
        inferred = value.shape if value.shape is not None and len(value.shape) == len(seen) else [None] * len(seen)
        dims: list[int | str] = []
        for axis, (known, sizes) in enumerate(zip(inferred, seen, strict=True)):
            is_shown = has_doubled and sizes[0] >= least_fixed and value not in unpredictable
            is_fixed = len(set(sizes)) == 1 and (is_shown or known == sizes[0])
            dims.append(sizes[0] if is_fixed else symbols.get(sizes, f"{value.name}_{axis}"))
        value.shape = ir.Shape(dims)


def _sized_by_values(graph: ir.Graph) -> set[ir.Value]:
    """The tensors, such as a detector's boxes, whose size may be the same on all samples only by chance."""
    follow_inputs, found = set(fed_inputs(graph)), set[ir.Value]()
    for node in graph:
        has_body = node.op_type in ("If", "Loop", "Scan")
        sizing = node.inputs[_SIZED_BY.get(node.op_type, slice(0))]
        if found.intersection(node.inputs) or follow_inputs.intersection(sizing) or (has_body and found):
            found.update(node.outputs)
            follow_inputs.update(node.outputs)
        elif has_body or (follow_inputs.intersection(node.inputs) and node.op_type not in ("Shape", "Size")):
            follow_inputs.update(node.outputs)
    return found
