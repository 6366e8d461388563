"""The layers, BatchNorms and constants in which the maps of one plan end."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Affine, Array, along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.graph.nodes import attribute, op, readers, required
from bnfold.graph.ops.layers import needs_add
from bnfold.graph.ops.maps import ARITHMETIC
from bnfold.graph.ops.projections import data_index, weights_of
from bnfold.graph.ops.quantized import Narrow
from bnfold.graph.view import ModelView, Parameters
from bnfold.rewrite.edit import Edge, Edit
from bnfold.rewrite.growth import notes_on_copies
from bnfold.rewrite.passes.fold_maps.bounds import check_cancellation
from bnfold.rewrite.passes.fold_maps.rules import Maps, Moves, Site


@dataclass
class Absorbers:
    """Fills in the edit that removes `start`."""

    model: ModelView
    edit: Edit
    start: ir.Node
    norm: Norm | None
    _constants: dict[ir.Node, dict[int, Array]] = field(default_factory=dict)
    _adds: int = 0

    @property
    def nodes(self) -> list[ir.Node]:
        return [*self.edit.parameters, *self._constants]

    def absorb(self, site: Site, maps: Maps) -> Moves:
        """Returns what must still move on: the bias of a MatMul, to the Add that follows it."""
        node, forward = site.node, site.forward
        old, moves = self.edit.parameters.get(node) or self.model.parameters(node), Moves()
        if set(maps) != {index := data_index(self.model.analysis, node) if forward else 0}:
            raise Blocked("uses the tensor as a parameter")
        step = maps[index].rearranged(np.transpose, 2) if forward and attribute(node, "transA") else maps[index]
        new = old.before(step) if forward else old.after(step)
        if forward and step.shifts and isinstance(new, Linear):
            with site.if_exact():
                check_cancellation(self.model, self.norm, node, new)
            if self._gains_add(node, new) and self._has_bias_add(node):
                moves, new = Moves(outputs={0: along(new.axis, shift=new.bias)}), replace(new, bias=0 * new.bias)
        self.edit.parameters[node] = new
        return moves

    def absorb_in_constant(self, edge: Edge, step: Affine) -> None:
        node, index = edge
        constants = self._constants.setdefault(node, {})
        old = constants[index] if index in constants else self.model.analysis.recipe(required(node, index))()
        may_grow = op(node) in ARITHMETIC or op(node) == "Sum"
        sizes = {axis - old.ndim: length for axis, length in enumerate(old.shape) if length > 1}
        if not (step.fits(old.shape) or (may_grow and sizes.items() <= step.sizes.items())):
            raise Blocked("has a constant that varies along another axis")
        constants[index] = step(old)

    def finish(self, node: ir.Node) -> None:
        """Make sure that one of the `nodes` can hold all that it has taken in."""
        for index, array in self._constants.get(node, {}).items():
            self.model.precision(required(node, index)).check_array(array)
            if array.squeeze().ndim > 1:  # a vector costs no more than the map that goes
                self._store_anew(required(node, index))
            self.edit.inputs[node, index] = array
        if not (new := self.edit.parameters.get(node)):
            return
        self.model.check_parameters(node, new)
        self._adds += (gains_add := self._gains_add(node, new))
        if self._adds > (self.norm is not None):  # one Add may take a BatchNorm's place
            raise Blocked("has no bias, so the graph would gain an Add", Cause.NO_GAIN)
        if not isinstance(new, Linear) or isinstance(new.weights, Narrow):
            return
        if gains_add or not new.has_scales_of(self.model.linear(node)):
            self._store_anew(weights_of(self.model.analysis, node))

    def _store_anew(self, weights: ir.Value) -> None:
        self.edit.notes = [*self.edit.notes, *notes_on_copies(self.model.analysis, weights, [self.start])]

    def _gains_add(self, node: ir.Node, parameters: Parameters) -> bool:
        return isinstance(parameters, Linear) and needs_add(self.model.analysis, node, parameters)

    def _has_bias_add(self, node: ir.Node) -> bool:
        following = readers(node.outputs[0])
        return [op(n) for n in following] == ["Add"] and any(map(self.model.analysis.is_constant, following[0].inputs))
