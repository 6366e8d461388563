"""Follows one map through the graph until layers have absorbed it, changing nothing.

A plan holds at most one map on each edge, which the reader is to apply to the tensor. Every move replaces
maps by others that give the same result. So whatever the order, a plan with no map left is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, Array, along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import BATCHNORM, SUMS, attribute, op, readers, reads, required
from bnfold.graph.ops.layers import needs_add
from bnfold.graph.ops.layouts import RECURRENT
from bnfold.graph.ops.maps import ARITHMETIC
from bnfold.graph.ops.projections import data_index, weights_of
from bnfold.graph.ops.quantised import Narrow
from bnfold.graph.view import ABSORBERS, ModelView, Parameters
from bnfold.rewrite.edit import Edge, Edit
from bnfold.rewrite.growth import notes_on_copies
from bnfold.rewrite.options import Options
from bnfold.rewrite.passes.fold_maps.bounds import check_cancellation, check_undo, gain_without
from bnfold.rewrite.passes.fold_maps.dead_ends import DeadEnds
from bnfold.rewrite.passes.fold_maps.rules import RULES, Maps, Moves, Site

_FIRST, _TRAVELLING, _ARRIVING, _LAST = range(4)
_JOINS = SUMS | {"Mul", "Concat"}
_AMPLIFIERS = SUMS | {"Mul", "Div", "ReduceSum"}  # their results may be larger than any operand
_QUANTISERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})


class Sweep(NamedTuple):
    """What all the plans of one sweep over the graph share."""

    model: ModelView
    options: Options
    idioms: dict[ir.Node, str]  # nodes whose constants must stay, and why
    dead_ends: DeadEnds


class Plan:
    """Makes up for removing the node `start`, whose map is `back` followed by `forth`."""

    def __init__(self, sweep: Sweep, start: ir.Node, operand: int, back: Affine, forth: Affine) -> None:
        self.edit = Edit()
        self.visited: list[ir.Node] = []
        self._sweep, self._model, self._analysis = sweep, sweep.model, sweep.model.analysis
        self.start, self._operand, self.back, self.forth = start, operand, back, forth
        self.source = required(start, operand)
        self._adjacent_only = sweep.options.adjacent_only
        self.norm = self._model.norm(start) if op(start) == BATCHNORM else None
        self._at = start  # the node that a Blocked speaks of
        self._doubt: Blocked | None = None
        self._constants: dict[Edge, Array] = {}
        self._backward: dict[Edge, Affine] = {}
        self._forward: dict[ir.Node, Maps] = {}
        self._queue: list[tuple[int, float, int, ir.Node, int | None]] = []
        self._serial = count()

    def advance(self, budget: int) -> bool:
        """Move maps until none is left, or until `budget` nodes have been visited."""
        try:
            if not self.visited:
                self._begin()
            while self._queue and len(self.visited) <= budget and not self._dead_end():
                *_, node, index = heappop(self._queue)
                if index is None and (maps := self._forward.pop(node, None)):
                    self._cross(node, maps, forward=True)
                elif index is not None and (step := self._backward.pop((node, index), None)):
                    self._pull(node, index, step)
            if is_done := not (self._backward or any(self._forward.values())):
                self._finish()
        except Blocked as blocked:
            raise self._located(blocked) from None
        if obstacle := self._doubt if is_done else self._dead_end():
            raise obstacle
        return is_done

    def _dead_end(self) -> Blocked | None:
        return self._sweep.dead_ends.after(self.visited, is_doubted=self._doubt is not None)

    def _located(self, blocked: Blocked) -> Blocked:
        return Blocked(
            f"{'it' if self._at is self.start else self._model.origins.describe(self._at)} {blocked}", blocked.cause
        )

    @contextmanager
    def _if_exact(self) -> Iterator[None]:
        """Lost digits are the cause only of a plan that is exact, so go on and find out."""
        try:
            yield
        except Blocked as blocked:
            self._doubt = self._doubt or self._located(blocked)

    def _begin(self) -> None:
        back, forth = self.back, self.forth
        self.visited.append(self.start)
        if not (back.is_identity or forth.is_identity):
            # The tensor between the parts is new, so its range must be sound.
            if back.shifts or self._adjacent_only:
                self._check_lossless(back, self.start.outputs[0])
            with self._if_exact():
                self._model.precision(self.start.outputs[0]).check_gain(back.scale)
        self._apply(self.start, Moves({self._operand: back}, {0: forth}))

    def _apply(self, node: ir.Node, moves: Moves) -> None:
        for index, step in moves.inputs.items():
            if not step.is_identity:
                self._put((node, index), self._take((node, index)).then(step), forward=False)
        for index, step in moves.outputs.items():
            if not step.is_identity:
                self._change(node.outputs[index], step)
                if step.scales and node is not self.start and op(node) in _AMPLIFIERS:
                    gain = self._gain(node.outputs[index], gain_without(self.norm, step))
                    with self._if_exact():
                        self._model.precision(node.outputs[index]).check_range(gain)
                for edge in reads(node.outputs[index]):
                    waiting = self._take(edge)
                    self._put(edge, step if waiting is IDENTITY else step.then(waiting), forward=True)

    def _take(self, edge: Edge) -> Affine:
        return self._backward.pop(edge, None) or self._forward.get(edge[0], {}).pop(edge[1], IDENTITY)

    def _put(self, edge: Edge, step: Affine, forward: bool) -> None:
        """Queue a map, in an order that lets maps on parallel paths meet, and a hopeless plan fail early."""
        node, index = edge
        if step.is_identity:
            return
        if forward:
            self._forward.setdefault(node, {})[index] = step
            is_join = node.op_type in _JOINS and len(node.inputs) > 1
            urgency = (_LAST if is_join else _FIRST, self._model.origins[node].place[0])
        else:
            self._backward[edge] = step
            producer = required(node, index).producer()
            position = np.inf if producer is None else self._model.origins[producer].place[0]
            urgency = (_ARRIVING, position) if op(producer) in ABSORBERS else (_TRAVELLING, -position)
        heappush(self._queue, (*urgency, next(self._serial), node, None if forward else index))

    def _pull(self, reader: ir.Node, index: int, step: Affine) -> None:
        """Make a tensor's producer apply the map, and the tensor's other readers undo it."""
        self._at, value = reader, required(reader, index)
        if self._analysis.is_constant(value):
            return self._absorb_in_constant((reader, index), step)
        if (producer := value.producer()) is None:
            raise Blocked(f"reads '{value.name}', an input of its graph", Cause.INTERFACE)
        if not step.fits(self._analysis.shape(value)):
            raise Blocked(f"broadcasts '{value.name}' along the channels, or its size there is open", Cause.OPEN)
        self._at = producer
        self._change(value, step)
        if reader is not self.start:
            with self._if_exact():
                self._model.precision(value).check_gain(self._gain(value, step.scale))
        undo = None
        for edge in reads(value):
            if edge != (reader, index):
                self._at, waiting = edge[0], self._take(edge)
                left = undo if undo and waiting is IDENTITY else waiting.undoing(step)
                if not left.is_identity and not undo:
                    self._check_lossless(step, value)
                    undo = IDENTITY.undoing(step)
                self._put(edge, left, forward=True)
        self._cross(producer, {value.index() or 0: step}, forward=False)

    def _change(self, value: ir.Value, step: Affine) -> None:
        if value.is_graph_output():
            raise Blocked(f"gives '{value.name}', an output of its graph", Cause.INTERFACE)
        if not step.is_finite:
            raise Blocked("would need a scale of zero undone")
        if not step.fits(self._analysis.shape(value)):
            raise Blocked("gives a tensor whose size along the channels is not known", Cause.OPEN)
        if self._adjacent_only and value not in (self.source, self.start.outputs[0]):
            raise Blocked("would give other values, which --adjacent-only rules out", Cause.OPTION)
        self.edit.changed[value] = None

    def _gain(self, value: ir.Value, factor: Array) -> Array:
        """Note that a tensor is scaled. Returns by how much in all, with the folds before this one."""
        self.edit.gains[value] = self.edit.gains.get(value, self._model.gain(value)) * factor
        return self.edit.gains[value]

    def _check_lossless(self, step: Affine, value: ir.Value) -> None:
        if self._adjacent_only:
            raise Blocked("would read other values, which --adjacent-only rules out", Cause.OPTION)
        with self._if_exact():
            check_undo(self.norm, step, self._model.precision(value))

    def _cross(self, node: ir.Node, maps: Maps, forward: bool) -> None:
        self._at = node
        self.visited.append(node)
        kind = op(node)
        if node is self.start:
            (step,) = maps.values()
            return self._apply(node, Moves(outputs={0: step}) if forward else Moves(inputs={self._operand: step}))
        self._model.check_editable(node)
        if node in self._sweep.idioms:
            raise Blocked(self._sweep.idioms[node])
        if kind in ABSORBERS or (forward and kind in RECURRENT):
            return self._absorb(node, maps, forward)
        if node.op_type in _QUANTISERS:
            raise Blocked("quantises an activation", Cause.QUANTISED)
        if kind not in RULES:
            raise Blocked("has no rule for a scale or a shift", Cause.INEXACT if kind else Cause.UNKNOWN)
        self._model.precision(node.outputs[0])
        self._apply(node, RULES[kind](Site(self._model, node, forward, self._if_exact), maps))

    def _absorb(self, node: ir.Node, maps: Maps, forward: bool) -> None:
        old = self.edit.parameters.get(node) or self._model.parameters(node)
        if set(maps) != {index := data_index(self._analysis, node) if forward else 0}:
            raise Blocked("uses the tensor as a parameter")
        step = maps[index].rearranged(np.transpose, 2) if forward and attribute(node, "transA") else maps[index]
        new = old.before(step) if forward else old.after(step)
        if forward and step.shifts and isinstance(new, Linear):
            with self._if_exact():
                check_cancellation(self._model, self.norm, node, new)
            if self._gains_add(node, new) and self._has_bias_add(node):
                self._apply(node, Moves(outputs={0: along(new.axis, shift=new.bias)}))
                new = replace(new, bias=np.zeros_like(new.bias))
        self.edit.parameters[node] = new

    def _gains_add(self, node: ir.Node, parameters: Parameters) -> bool:
        return isinstance(parameters, Linear) and needs_add(self._analysis, node, parameters)

    def _needs_new_weights(self, node: ir.Node, new: Linear) -> bool:
        old = self._model.linear(node)
        is_scaled = (new.in_scale != old.in_scale).any() or (new.out_scale != old.out_scale).any()
        return not isinstance(new.weights, Narrow) and bool(is_scaled or self._gains_add(node, new))

    def _has_bias_add(self, node: ir.Node) -> bool:
        following = readers(node.outputs[0])
        return [op(n) for n in following] == ["Add"] and any(map(self._analysis.is_constant, following[0].inputs))

    def _absorb_in_constant(self, edge: Edge, step: Affine) -> None:
        old = self._constants[edge] if edge in self._constants else self._analysis.recipe(required(*edge))()
        may_grow = op(edge[0]) in ARITHMETIC or op(edge[0]) == "Sum"
        sizes = {axis - old.ndim: length for axis, length in enumerate(old.shape) if length > 1}
        if not (step.fits(old.shape) or (may_grow and sizes.items() <= step.sizes.items())):
            raise Blocked("has a constant that varies along another axis")
        self._constants[edge] = step(old)

    def _rewrite(self, weights: ir.Value) -> None:
        self.edit.notes = [*self.edit.notes, *notes_on_copies(self._analysis, weights, [self.start])]

    def _finish(self) -> None:
        for node, parameters in self.edit.parameters.items():
            self._at = node
            self._model.check_parameters(node, parameters)
            if isinstance(parameters, Linear) and self._needs_new_weights(node, parameters):
                self._rewrite(weights_of(self._analysis, node))
        for (node, index), array in self._constants.items():
            self._at = node
            self._model.precision(required(node, index)).check_array(array)
            if array.squeeze().ndim > 1:  # a vector costs no more than the map that goes
                self._rewrite(required(node, index))
            self.edit.inputs[node, index] = array
        # One Add may take a BatchNorm's place. Anything more would be no gain.
        gaining = [node for node, parameters in self.edit.parameters.items() if self._gains_add(node, parameters)]
        if len(gaining) > (self.norm is not None):
            self._at = gaining[-1]
            raise Blocked("has no bias, so the graph would gain an Add", Cause.NO_GAIN)
