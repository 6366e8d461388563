"""Constant folding, as far as it leaves the file no larger, or all of it with --expand-weights."""

import math
from functools import cached_property

import onnx_ir as ir

from bnfold.algebra.dims import fixed
from bnfold.graph.nodes import op
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.low_precision import stored_sources
from bnfold.graph.storage import every_graph, stored_tensors
from bnfold.rewrite.edit import Edit
from bnfold.rewrite.passes.base import AnyType, Tidying

_NODE_BYTES = 64  # about what a node takes in a file
_MOST_REPEATED_BYTES = 1024  # enough for a bias of zeros
_LARGEST_TABLE_BYTES = 2**22


class FoldConstants(Tidying):
    """An edit replaces the last node of a computation, and so removes all of it."""

    name = "constants"
    op_types = AnyType()

    @cached_property
    def _spent(self) -> float:
        """The bytes by which this sweep has let the file grow."""
        return 0.0

    def plan(self, node: ir.Node) -> Edit | None:
        if not (results := self._results.get(node)):
            return None
        if not all(self._may_grow(value) or self._fits(value) for value in results):
            return None
        readers = [reader for value in results for reader in value.consumers()]
        return Edit(replacements={value: self._tensor(value) for value in results}, destinations=readers)

    def _may_grow(self, value: ir.Value) -> bool:
        """A user who sets a shape wants what follows from it stored, such as anchors, masks and positions."""
        if self.options.expand_weights or not self.options.set_shape:
            return self.options.expand_weights
        sources = filter(self._is_large, stored_sources(self.analysis, value, lambda _: True))
        width = self.analysis.info(value).dtype.itemsize
        is_widened = any(self.analysis.info(source).dtype.itemsize < width for source in sources)
        return self._bytes(value) <= _LARGEST_TABLE_BYTES and not is_widened

    def _tensor(self, value: ir.Value) -> ir.TensorProtocol:
        read, (dtype, shape) = self.analysis.recipe(value), self.analysis.info(value)
        if not self._is_large(value):
            return ir.Tensor(read())
        return ir.LazyTensor(lambda: ir.Tensor(read()), dtype, ir.Shape(fixed(shape) or ()))

    @cached_property
    def _allowances(self) -> dict[ir.Node, float]:
        """The nodes that could go, in order, each with the most bytes that its results may take.

        After an operator that widens or repeats numbers, that is as many bytes as they are made from.
        """
        allowed: dict[ir.Node, float] = {}
        is_constant = self.analysis.is_constant
        for node in (n for n in self.model.origins.present(self.op_types) if any(map(is_constant, n.outputs))):
            inputs = {value for value in node.inputs if value and is_constant(value)}
            computed = {value: p for value in inputs if (p := value.producer()) and op(p) != "Constant"}
            names_output = op(node) == "Identity" and node.outputs[0].is_graph_output()
            stays = names_output or any(map(self.must_stay_computed, node.outputs))
            if self.model.is_editable(node) and all(p in allowed for p in computed.values()) and not stays:
                sizes = {v: min(self._bytes(v), allowed[computed[v]] if v in computed else math.inf) for v in inputs}
                is_inflated = has(node, Tag.REPEATS, Tag.CAST) or any(
                    size < self._bytes(v) for v, size in sizes.items()
                )
                allowance = _MOST_REPEATED_BYTES if has(node, Tag.REPEATS) else _NODE_BYTES
                allowed[node] = max(sum(sizes.values()), allowance) if is_inflated else math.inf
        return allowed

    @cached_property
    def _results(self) -> dict[ir.Node, list[ir.Value]]:
        """The nodes that are to go, each with the results that have to be stored."""
        results: dict[ir.Node, list[ir.Value]] = {}
        for node, allowed in reversed(self._allowances.items()):
            needed = [value for value in node.outputs if self._outlasts(value, results)]
            if all(map(self._may_grow, needed)) or sum(map(self._bytes, needed)) <= allowed:
                results[node] = needed
        return results

    def _outlasts(self, value: ir.Value, going: dict[ir.Node, list[ir.Value]]) -> bool:
        """Whether a tensor may still be read once these nodes have gone. Those with large results might stay."""
        return value.is_graph_output() or any(
            reader not in going or (not self._is_large(value) and self._is_large(reader.outputs[0]))
            for reader in value.consumers()
        )

    @cached_property
    def _verdicts(self) -> dict[ir.Value, bool]:
        return {}

    def _fits(self, start: ir.Value) -> bool:
        """Tensors that are computed from the same weights are judged together, as the weights go only if all do."""
        if self._is_large(start) and start not in self._verdicts:
            group, seen, growth = [start], {start}, 0.0
            for value in group:
                is_computed = value.producer() in self._results
                growth += self._bytes(value) * (self._outlasts(value, self._results) - (not is_computed))
                growth -= _NODE_BYTES * is_computed
                for node in (n for n in (value.producer(), *value.consumers()) if n and n in self._results):
                    linked = {v for v in (*node.inputs, *node.outputs) if v and self.analysis.is_constant(v)} - seen
                    seen |= linked
                    group += filter(self._is_large, linked)
            if fits := growth <= 0 or self._spent + growth <= self._saved:
                self._spent += max(growth, 0)
            self._verdicts.update(dict.fromkeys(group, fits))
        return self._verdicts.get(start, True)

    @cached_property
    def _saved(self) -> float:
        """The bytes of stored tensors that other rewrites have saved."""
        stored = (value for graph in every_graph(self.model.origins.model) for value in stored_tensors(graph))
        return self.analysis.bytes_at_first - sum(map(self._bytes, stored))

    def _is_large(self, value: ir.Value) -> bool:
        return self._bytes(value) > _NODE_BYTES

    def _bytes(self, value: ir.Value) -> float:
        return self.analysis.info(value).nbytes


class ScalarBounds(Tidying):
    """Range accepts an input of shape [1] that is computed at run time, but an initializer must be a scalar."""

    name = "range-bounds"
    op_types = frozenset({"Range"})

    def plan(self, node: ir.Node) -> Edit | None:
        edit = Edit()
        for index, value in enumerate(node.inputs):
            if (bound := self.analysis.constant(value)) is not None and bound.shape == (1,):
                edit.inputs[node, index] = ir.Tensor(bound.reshape(()))
        return edit if edit.inputs else None
