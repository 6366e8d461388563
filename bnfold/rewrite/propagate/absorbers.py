"""Where a transform ends: in the parameters of a layer or a BatchNorm, or in a constant."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Affine, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import attribute, op, readers, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.layers import needs_add
from bnfold.graph.ops.projections import data_index
from bnfold.graph.view import ModelView
from bnfold.rewrite.edit import Edge, Edit
from bnfold.rewrite.propagate.rules.base import Moves, Site, Transforms


def absorb(site: Site, transforms: Transforms, edit: Edit) -> Moves:
    """Returns what must still move on: a MatMul has no bias, so it hands a shift to the Add that follows it."""
    model, node, forward = site
    old, moves = edit.parameters.get(node) or model.parameters(node), Moves()
    index = data_index(model.analysis, node) if forward else 0
    if set(transforms) != {index}:
        raise Blocked("uses the tensor as a parameter")
    transform = transforms[index]
    if forward and attribute(node, "transA"):
        transform = transform.rearranged(np.transpose, 2)
    new = old.before(transform) if forward else old.after(transform)
    if forward and transform.shifts and isinstance(new, Linear) and _has_separate_bias(model, node, new):
        moves, new = Moves(outputs={0: along(new.axis, shift=new.bias)}), replace(new, bias=0 * new.bias)
    edit.parameters[node] = new
    return moves


def _has_separate_bias(model: ModelView, node: ir.Node, layer: Linear) -> bool:
    following = readers(node.outputs[0])
    is_added = [op(each) for each in following] == ["Add"] and any(map(model.analysis.is_constant, following[0].inputs))
    return is_added and needs_add(model.analysis, node, layer)


def absorb_in_constant(model: ModelView, edge: Edge, transform: Affine, edit: Edit) -> None:
    node, index = edge
    old = np.asarray(edit.inputs[edge] if edge in edit.inputs else model.analysis.constant(required(node, index)))
    sizes = {axis - old.ndim: length for axis, length in enumerate(old.shape) if length > 1}
    can_broadcast = has(node, Tag.ARITHMETIC, Tag.SUM) and sizes.items() <= transform.sizes.items()
    if not (transform.fits(old.shape) or can_broadcast):
        raise Blocked("has a constant that varies along another axis")
    edit.inputs[edge] = transform(old)
