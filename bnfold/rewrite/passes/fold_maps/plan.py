"""Follows one map through the graph until layers have absorbed it, changing nothing.

A plan holds at most one map on each edge, which the reader is to apply to the tensor. Every move replaces
maps by others that give the same result. So whatever the order, a plan with no map left is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, Array
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.nodes import BATCHNORM, SUMS, op, reads, required
from bnfold.graph.ops.layouts import RECURRENT
from bnfold.graph.view import ABSORBERS, ModelView
from bnfold.rewrite.edit import Edge, Edit
from bnfold.rewrite.options import Options
from bnfold.rewrite.passes.fold_maps.absorbers import Absorbers
from bnfold.rewrite.passes.fold_maps.bounds import check_undo, gain_without
from bnfold.rewrite.passes.fold_maps.dead_ends import DeadEnds
from bnfold.rewrite.passes.fold_maps.rules import RULES, Maps, Moves, Site

BUDGETS = (3, 12, 48, 256)  # of nodes: plans advance side by side, so that a short one wins over a long one
TOO_LONG = Blocked(f"more than {BUDGETS[-1]} nodes would be involved", Cause.NO_GAIN)

_FIRST, _TRAVELLING, _ARRIVING, _LAST = range(4)
_MOST_RETURNS = 4
_JOINS = SUMS | {"Mul", "Concat"}
_AMPLIFIERS = SUMS | {"Mul", "Div", "ReduceSum"}  # their results may be larger than any operand
_QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})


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
        self.at = start  # the node that a Blocked speaks of
        self._doubt: Blocked | None = None
        self._absorbers = Absorbers(self._model, self.edit, start, self.norm)
        self._backward: dict[Edge, Affine] = {}
        self._forward: dict[ir.Node, Maps] = {}
        self._queue: list[tuple[int, float, int, ir.Node, int | None]] = []
        self._serial = count()

    def advance(self, budget: int) -> Blocked | None:
        """Move maps until none is left. Returns the obstacle, or TOO_LONG once `budget` nodes have been visited.

        It is not raised, as its traceback would keep the plan and all its arrays alive.
        """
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
                for node in self._absorbers.nodes:
                    self.at = node
                    self._absorbers.finish(node)
        except Blocked as blocked:
            return self._located(blocked)
        return self._doubt if is_done else self._dead_end() or TOO_LONG

    def _dead_end(self) -> Blocked | None:
        return self._sweep.dead_ends.after(self.visited, is_doubted=self._doubt is not None)

    def _located(self, blocked: Blocked) -> Blocked:
        return Blocked(
            f"{'it' if self.at is self.start else self._model.origins.describe(self.at)} {blocked}", blocked.cause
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
        self.at, value = reader, required(reader, index)
        if self._analysis.is_constant(value):
            return self._absorbers.absorb_in_constant((reader, index), step)
        if (producer := value.producer()) is None:
            raise Blocked(f"reads '{value.name}', an input of its graph", Cause.INTERFACE)
        if not step.fits(self._analysis.shape(value)):
            raise Blocked(f"broadcasts '{value.name}' along the channels, or its size there is open", Cause.DYNAMIC)
        self.at = producer
        self._change(value, step)
        if reader is not self.start:
            with self._if_exact():
                self._model.precision(value).check_gain(self._gain(value, step.scale))
        undo = None
        for edge in reads(value):
            if edge != (reader, index):
                self.at, waiting = edge[0], self._take(edge)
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
            raise Blocked("gives a tensor whose size along the channels is not known", Cause.DYNAMIC)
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
        self.at = node
        self.visited.append(node)
        kind = op(node)
        if node is self.start:
            if self.visited.count(node) > _MOST_RETURNS:
                raise Blocked("would get its own map back, again and again")
            (step,) = maps.values()
            return self._apply(node, Moves(outputs={0: step}) if forward else Moves(inputs={self._operand: step}))
        self._model.check_editable(node)
        if node in self._sweep.idioms:
            raise Blocked(self._sweep.idioms[node])
        site = Site(self._model, node, forward, self._if_exact)
        if kind in ABSORBERS or (forward and kind in RECURRENT):
            return self._apply(node, self._absorbers.absorb(site, maps))
        if node.op_type in _QUANTIZERS:
            raise Blocked("quantizes an activation", Cause.QUANTIZED)
        if kind not in RULES:
            raise Blocked("has no rule for a scale or a shift", Cause.INEXACT if kind else Cause.UNKNOWN)
        self._model.precision(node.outputs[0])
        self._apply(node, RULES[kind](site, maps))
