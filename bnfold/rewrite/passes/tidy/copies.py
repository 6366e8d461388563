"""Slices, Concats and scatters that copy more than they need to.

Slice ─> Slice, or Concat ─> Concat        becomes        one of them
Concat ─> Slice                            becomes        the parts that the Slice takes
"""

import math
from bisect import bisect_right

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.dims import Dim, fixed
from bnfold.graph.nodes import attribute, op, required, sole_reader
from bnfold.graph.ops.settings import Cut, cuts_of
from bnfold.rewrite.edit import Edit, New, Operand
from bnfold.rewrite.passes.base import Tidying
from bnfold.rewrite.policy.runtimes import MOST_COPIED_PARTS, copies_quickly, is_large_scatter


def _rising(cut: Cut, length: Dim) -> range:
    """The positions that a cut takes."""
    if not isinstance(length, int) or not isinstance(cut.step, int) or cut.step < 1:
        raise Blocked("goes backward, or along an axis of dynamic size")
    return cut.of(range(length))


def _recut(edit: Edit, node: ir.Node, source: ir.Value, new: dict[int, Cut]) -> Edit:
    """Add to an edit that a Slice takes something else, from another tensor."""
    starts, ends, steps = np.array([*new.values()], np.int64).T.copy()
    bounds = {"starts": starts, "ends": ends, "axes": np.array([*new], np.int64)}
    edit.inputs[node, 0] = source
    if len(node.inputs) == 1:  # before opset 10
        edit.attributes[node] = {name: numbers.tolist() for name, numbers in bounds.items()}
    else:
        edit.inputs |= {(node, i): numbers for i, numbers in enumerate([*bounds.values(), steps], start=1)}
    return edit


class JoinSlices(Tidying):
    """Merges a Slice into its consumers, if they are all Slices."""

    name = "slices"
    op_types = frozenset({"Slice"})

    def plan(self, node: ir.Node) -> Edit | None:
        result = node.outputs[0]
        if result.is_graph_output() or not result.uses() or any(op(n) != "Slice" or i for n, i in result.uses()):
            return None
        edit, own, shape = Edit(), cuts_of(self.analysis, node), self.analysis.shape(required(node)) or ()
        for reader in result.consumers():
            self.model.check_editable(reader)
            joined = own | (theirs := cuts_of(self.analysis, reader))
            for axis in own.keys() & theirs.keys():
                first = _rising(own[axis], shape[axis])
                second = _rising(theirs[axis], len(first))
                if not (taken := first[second.start : second.stop : second.step]):
                    return None
                joined[axis] = Cut(taken[0], taken[-1] + 1, taken.step if taken[1:] else 1)
            if not joined:
                return None
            _recut(edit, reader, required(node), joined)
        return edit


class SliceParts(Tidying):
    """A Slice of a Concat reads the parts themselves, if it stays within one, or takes a few whole ones."""

    name = "sliced-concats"
    op_types = frozenset({"Slice"})

    def plan(self, node: ir.Node) -> Edit | None:
        if not self.earlier(source := required(node), "Concat"):
            return None
        own, rank = cuts_of(self.analysis, node), len(self.analysis.shape(source) or ())
        # Nested Concats are passed at once, as each level would take another sweep over the graph.
        while (concat := self.earlier(source, "Concat")) and (bounds := self.analysis.concat_bounds(concat)):
            axis = attribute(concat, "axis") % rank
            if axis not in own or not (run := _rising(own[axis], bounds[-1])):
                break
            first, last = (bisect_right(bounds, position) - 1 for position in (run[0], run[-1]))
            if len(own) == 1 and run == range(bounds[first], bounds[last + 1]) and last - first < MOST_COPIED_PARTS:
                parts = [required(concat, index) for index in range(first, last + 1)]
                whole = New("Concat", parts, {"axis": axis}, like=node) if parts[1:] else parts[0]
                return Edit(replacements={node.outputs[0]: whole})
            if first != last:
                break
            source = required(concat, first)
            own[axis] = Cut(run[0] - bounds[first], run[-1] + 1 - bounds[first], run.step)
        return None if source is node.inputs[0] else _recut(Edit(), node, source, own)


class JoinConcats(Tidying):
    name = "concats"
    op_types = frozenset({"Concat"})

    def plan(self, node: ir.Node) -> Edit | None:
        if self._is_inner(node.outputs[0]) or not any(map(self._is_inner, node.inputs)):
            return None
        parts, waiting = [], list(node.inputs[::-1])
        while waiting:
            if self._is_inner(value := waiting.pop()) and (inner := self.earlier(value, "Concat")):
                waiting += inner.inputs[::-1]
            else:
                parts.append(value)
        return Edit(replacements={node.outputs[0]: New("Concat", parts, like=node)})

    def _is_inner(self, value: ir.Value | None) -> bool:
        """Whether a Concat gives a tensor only to another one along the same axis."""
        inner = self.earlier(value, "Concat")
        outer = sole_reader(value) if value and inner else None
        if not (value and inner and outer) or op(outer) != "Concat" or not self.model.is_editable(outer):
            return False
        apart = abs(attribute(inner, "axis") - attribute(outer, "axis"))
        return apart in (0, len(self.analysis.shape(value) or ())) and not self.analysis.is_constant(value)


class ConcatenateScatter(Tidying):
    """`x[:, :, 2:6] = y` is exported as a ScatterND with a table of every position. It becomes a Concat."""

    name = "scatters"
    op_types = frozenset({"ScatterND"})

    def plan(self, node: ir.Node) -> Edit | None:
        data, indices, updates = (required(node, index) for index in range(3))
        shape, table = fixed(self.analysis.shape(data)), fixed(self.analysis.shape(indices))
        is_plain = attribute(node, "reduction", "none") == "none" and not self.analysis.is_constant(node.outputs[0])
        if not (is_plain and shape and table and self.analysis.is_constant(indices)):
            return None
        if not is_large_scatter(math.prod(table[:-1]), math.prod(shape)):
            return None
        if not (slab := _slab(self.analysis.recipe(indices)(), shape)):
            return None
        axis, start, end = slab
        if end - start == shape[axis]:
            return self.bypass(node, updates)
        if not copies_quickly((end - start) * math.prod(shape[axis + 1 :])):
            return None

        def kept(first: int, stop: int) -> list[Operand]:
            return [New("Slice", [data, *np.array([[first], [stop], [axis]], np.int64)])] if first < stop else []

        joined = New("Concat", [*kept(0, start), updates, *kept(end, shape[axis])], {"axis": axis}, like=node)
        return Edit(replacements={node.outputs[0]: joined})


def _slab(indices: Array, shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """An axis, a start and an end, if the indices list just those positions, in order, and every one on other axes."""
    *box, depth = indices.shape
    if len(box) != depth or depth > len(shape):
        return None
    axis = next((axis for axis in range(depth) if box[axis] != shape[axis]), 0)
    positions = np.where(indices < 0, indices + shape[:depth], indices)
    start, wanted = int(positions.flat[axis]), np.moveaxis(np.indices(box), 0, -1)
    wanted[..., axis] += start
    is_inside = 0 <= start <= shape[axis] - box[axis] and tuple(box[axis + 1 :]) == shape[axis + 1 : depth]
    return (axis, start, start + box[axis]) if is_inside and np.array_equal(positions, wanted) else None
