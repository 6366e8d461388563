"""Follows one map through the graph until layers have absorbed it, changing nothing.

A plan holds at most one map on each edge, which the reader is to apply to the tensor. Every move replaces
maps by others that give the same result. So whatever the order, a plan with no map left is exact.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import count

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, Array, along
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.linear import Linear
from bnfold.graph.network import UNITS, Network, Unit
from bnfold.graph.nodes import BATCHNORM, SUMS, attribute, op, readers, reads, required
from bnfold.graph.ops.layers import needs_add
from bnfold.graph.ops.maps import ARITHMETIC, Step
from bnfold.rewrite.bounds import check_cancellation, check_undo
from bnfold.rewrite.rules import RULES, Maps, Moves, Site

Edge = tuple[ir.Node, int]

# Plans advance side by side and the smallest wins. The last bound keeps time linear in the graph.
_BUDGETS = (3, 12, 48, 256)
_FIRST, _TRAVELLING, _ARRIVING, _LAST = range(4)
_JOINS = SUMS | {"Mul", "Concat"}
_QUANTISERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})


@dataclass
class Edits:
    """What removing a node takes."""

    units: dict[ir.Node, Unit] = field(default_factory=dict)
    constants: dict[Edge, Array] = field(default_factory=dict)
    changed: dict[ir.Value, None] = field(default_factory=dict)  # tensors that get other numbers, in order
    visited: list[ir.Node] = field(default_factory=list)


def plan_removal(network: Network, node: ir.Node, step: Step, adjacent_only: bool) -> Edits:
    """The smallest edits that make up for removing a map. Raises Blocked, with the reason on each side."""
    plans = (_Plan(network, node, step.operand, *parts, adjacent_only) for parts in _divisions(step.map))
    numbered: Iterable[tuple[int, _Plan]] = enumerate(plans)
    reasons: dict[int, str] = {}
    for budget in _BUDGETS:
        unfinished = []
        for number, plan in numbered:
            try:
                if plan.advance(budget):
                    return plan.edits
                unfinished.append((number, plan))
                reasons[number] = f"more than {budget} nodes would be involved"
            except Blocked as blocked:
                reasons[number] = f"{'it' if plan.at is node else network.editor.describe(plan.at)} {blocked}"
        numbered = unfinished
    raise Blocked(f"cannot go backward, as {reasons[0]}; nor forward, as {reasons[1]}")


def _divisions(step: Affine) -> Iterator[tuple[Affine, Affine]]:
    """Ways to write a map as a part that goes backward, followed by a part that goes forward."""
    yield step, IDENTITY
    yield IDENTITY, step
    scale, shift = step.scale, step.shift
    if step.scales and step.shifts:
        yield Affine(shift=shift / scale), Affine(scale)
        yield Affine(scale), Affine(shift=shift)
    if (scale < 0).any():  # a Relu or a MaxPool on one side passes only the magnitude
        sign = np.where(scale < 0, -1.0, 1.0)
        yield Affine(sign, shift / abs(scale)), Affine(abs(scale))
        yield Affine(abs(scale)), Affine(sign, shift)


class _Plan:
    def __init__(
        self, network: Network, seed: ir.Node, operand: int, back: Affine, forth: Affine, adjacent_only: bool
    ) -> None:
        self.edits = Edits()
        self.at = seed  # the node that a Blocked speaks of
        self._network, self._analysis, self._position = network, network.analysis, network.editor.position
        self._seed, self._operand, self._parts = seed, operand, (back, forth)
        self._adjacent_only = adjacent_only
        self._norm = network.norm(seed) if op(seed) == BATCHNORM else None
        self._backward: dict[Edge, Affine] = {}
        self._forward: dict[ir.Node, Maps] = {}
        self._queue: list[tuple[int, int, int, ir.Node, int | None]] = []
        self._serial = count()

    def advance(self, budget: int) -> bool:
        """Move maps until none is left, or until `budget` nodes have been visited."""
        if not self.edits.visited:
            self._start()
        while self._queue and len(self.edits.visited) <= budget:
            *_, node, index = heappop(self._queue)
            if index is None and (maps := self._forward.pop(node, None)):
                self._cross(node, maps, forward=True)
            elif index is not None and (step := self._backward.pop((node, index), None)):
                self._pull(node, index, step)
        if self._backward or any(self._forward.values()):
            return False
        self._check_edits()
        return True

    def _start(self) -> None:
        back, forth = self._parts
        self.edits.visited.append(self._seed)
        if not (back.is_identity or forth.is_identity):
            # The tensor between the parts is new, so its range must be sound.
            if back.shifts or self._adjacent_only:
                self._check_lossless(back, self._seed.outputs[0])
            self._network.precision(self._seed.outputs[0]).check_gain(back)
        self._apply(self._seed, Moves({self._operand: back}, {0: forth}))

    def _apply(self, node: ir.Node, moves: Moves) -> None:
        for index, step in moves.inputs.items():
            if not step.is_identity:
                self._put((node, index), self._take((node, index)).then(step), forward=False)
        for index, step in moves.outputs.items():
            if not step.is_identity:
                self._change(node.outputs[index], step)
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
            urgency = (_LAST if is_join else _FIRST, self._position[node])
        else:
            self._backward[edge] = step
            producer = required(node, index).producer()
            position = len(self._position) if producer is None else self._position[producer]
            urgency = (_ARRIVING, position) if op(producer) in UNITS else (_TRAVELLING, -position)
        heappush(self._queue, (*urgency, next(self._serial), node, None if forward else index))

    def _pull(self, reader: ir.Node, index: int, step: Affine) -> None:
        """Make a tensor's producer apply the map, and the tensor's other readers undo it."""
        self.at, value = reader, required(reader, index)
        if self._analysis.is_constant(value):
            return self._absorb_in_constant((reader, index), step)
        if (producer := value.producer()) is None:
            raise Blocked(f"reads '{value.name}', an input of its graph")
        if not step.fits(self._analysis.shape(value)):
            raise Blocked(f"broadcasts '{value.name}' along the channels, or its size there is open")
        self.at = producer
        self._change(value, step)
        if reader is not self._seed:
            self._network.precision(value).check_gain(step)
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
            raise Blocked(f"gives '{value.name}', an output of its graph")
        if not step.is_finite:
            raise Blocked("would need a scale of zero undone")
        if not step.fits(self._analysis.shape(value)):
            raise Blocked("gives a tensor whose size along the channels is not known")
        if self._adjacent_only and value not in (self._seed.inputs[self._operand], self._seed.outputs[0]):
            raise Blocked("would give other values, which --adjacent-only rules out")
        self.edits.changed[value] = None

    def _check_lossless(self, step: Affine, value: ir.Value) -> None:
        if self._adjacent_only:
            raise Blocked("would read other values, which --adjacent-only rules out")
        check_undo(self._norm, step, self._network.precision(value))

    def _cross(self, node: ir.Node, maps: Maps, forward: bool) -> None:
        self.at = node
        self.edits.visited.append(node)
        kind = op(node)
        if node is self._seed:
            (step,) = maps.values()
            return self._apply(node, Moves(outputs={0: step}) if forward else Moves(inputs={self._operand: step}))
        self._network.check_editable(node)
        if kind in UNITS:
            return self._absorb_in_unit(node, maps, forward)
        if node.op_type in _QUANTISERS:
            raise Blocked("quantises an activation; fold before quantising")
        if kind not in RULES:
            raise Blocked("has no rule for a scale or a shift")
        self._network.precision(node.outputs[0])
        self._apply(node, RULES[kind](Site(self._network, node, forward), maps))

    def _absorb_in_unit(self, node: ir.Node, maps: Maps, forward: bool) -> None:
        old = self.edits.units.get(node) or self._network.unit(node)
        if set(maps) != {0}:
            raise Blocked("uses the tensor as a parameter")
        step = maps[0].rearranged(np.transpose, 2) if forward and attribute(node, "transA") else maps[0]
        new = old.before(step) if forward else old.after(step)
        if forward and step.shifts and isinstance(old, Linear) and isinstance(new, Linear):
            check_cancellation(self._norm, old, new, self._network.precision(node.outputs[0]))
            if self._gains_add(node, new) and self._has_bias_add(node):
                self._apply(node, Moves(outputs={0: along(-1, shift=new.bias)}))
                new = replace(new, bias=np.zeros_like(new.bias))
        self.edits.units[node] = new

    def _gains_add(self, node: ir.Node, unit: Unit) -> bool:
        if op(node) != "MatMul" or not isinstance(unit, Linear) or not needs_add(self._analysis, node, unit):
            return False
        return not self._network.layer(node).bias.any()

    def _has_bias_add(self, node: ir.Node) -> bool:
        following = readers(node.outputs[0])
        return [op(n) for n in following] == ["Add"] and any(map(self._analysis.is_constant, following[0].inputs))

    def _absorb_in_constant(self, edge: Edge, step: Affine) -> None:
        old = self.edits.constants[edge] if edge in self.edits.constants else self._analysis.recipe(required(*edge))()
        may_grow = op(edge[0]) in ARITHMETIC or op(edge[0]) == "Sum"
        sizes = {axis - old.ndim: length for axis, length in enumerate(old.shape) if length > 1}
        if not (step.fits(old.shape) or (may_grow and sizes.items() <= step.sizes.items())):
            raise Blocked("has a constant that varies along another axis")
        self.edits.constants[edge] = step(old)

    def _check_edits(self) -> None:
        for node, unit in self.edits.units.items():
            self.at = node
            self._network.check_unit(node, unit)
        for (node, index), array in self.edits.constants.items():
            self.at = node
            self._network.precision(required(node, index)).check_array(array)
        # One Add may take a BatchNorm's place. Anything more would be no gain.
        gaining = [node for node, unit in self.edits.units.items() if self._gains_add(node, unit)]
        if len(gaining) > (self._norm is not None):
            self.at = gaining[-1]
            raise Blocked("has no bias, so the graph would gain an Add")
