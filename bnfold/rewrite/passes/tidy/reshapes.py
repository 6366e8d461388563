"""Reshapes and transposes in a row, and reshapes whose target is computed from dynamic dimensions."""

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.dims import Dim, Shape, Symbolic, is_zero_only_with, product
from bnfold.graph.nodes import op, required, sole_reader
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.ops.settings import order_of
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.base import Tidying

_LONGEST_CHAIN = 4


def target_for(old: Shape | None, new: Shape | None, divisor: Dim = 1) -> Array | None:
    """A constant with which Reshape makes one shape of another: 0 copies a size, and -1 infers one.

    The two together fail where a copied size is zero. That is allowed only if the original fails there too, as it
    infers a size itself and `divisor`, the product of its other sizes, is then zero.
    """
    if new is None or 0 in new:
        return None
    copied = {axis for axis, dim in enumerate(old or ()) if new[axis : axis + 1] == (dim,)}
    target = [(0 if axis in copied else -1) if isinstance(dim, Symbolic) else dim for axis, dim in enumerate(new)]
    can_infer = is_zero_only_with(product(new[axis] for axis in copied), divisor)
    is_sound = -1 not in target or (target.count(-1) == 1 and can_infer)
    return np.array(target, np.int64) if is_sound else None


class FixTargets(Tidying):
    name = "reshape-targets"
    op_types = frozenset({"Reshape"})

    def plan(self, node: ir.Node) -> Edit | None:
        sizes = self.analysis.sizes(required(node, 1))
        if sizes is None or self.analysis.is_constant(node.inputs[1]):
            return None
        old, new = map(self.analysis.shape, (required(node), node.outputs[0]))
        if new is None or sizes.shape != (len(new),):
            return None
        divisor = product(dim for dim, size in zip(new, sizes, strict=True) if size != -1) if -1 in sizes else 1
        if (target := target_for(old, new, divisor)) is None:
            return None
        return Edit(inputs={(node, 1): target}, attributes={node: {"allowzero": None}})


class CancelLayout(Tidying):
    """With --no-tidy, it cancels only those that another rewrite has brought together."""

    name = "reshapes"
    op_types = tagged(Tag.RESHAPE) | {"Transpose"}

    def plan(self, node: ir.Node) -> Edit | None:
        if not (self.options.tidy or node in self.model.origins.rewired):
            return None
        return (self._transposes(node) if op(node) == "Transpose" else None) or self._reshapes(node)

    def _only_reshapes(self, node: ir.Node) -> bool:
        """A Transpose that moves only axes of length 1 does too."""
        if op(node) != "Transpose" or (shape := self.analysis.shape(required(node))) is None:
            return has(node, Tag.RESHAPE)
        moved = [axis for axis in order_of(node, len(shape)) if shape[axis] != 1]
        return moved == sorted(moved)

    def _reshapes(self, node: ir.Node) -> Edit | None:
        result, source, shorter = node.outputs[0], required(node), None
        shape, is_private = self.analysis.shape(result), self.options.tidy
        for _ in range(_LONGEST_CHAIN if shape is not None and self._only_reshapes(node) else 0):
            if not (earlier := self.earlier(source, *self.op_types)) or not self._only_reshapes(earlier):
                break
            is_private, source = is_private and sole_reader(source) is not None, required(earlier)
            if self.analysis.shape(source) == shape:
                return self.bypass(node, source)
            if is_private and (target := target_for(self.analysis.shape(source), shape)) is not None:
                shorter = Edit(replacements={result: New("Reshape", [source, target], {"allowzero": None}, like=node)})
        return shorter

    def _transposes(self, node: ir.Node) -> Edit | None:
        if (shape := self.analysis.shape(source := required(node))) is None:
            return None
        order = order_of(node, len(shape))
        if order == sorted(order):
            return self.bypass(node, source)
        if not (first := self.earlier(source, "Transpose")):
            return None
        order = [order_of(first, len(shape))[axis] for axis in order]
        if order == sorted(order):
            return self.bypass(node, required(first))
        return (
            Edit(inputs={(node, 0): required(first)}, attributes={node: {"perm": order}})
            if sole_reader(source)
            else None
        )
