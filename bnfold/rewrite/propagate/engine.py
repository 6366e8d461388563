"""Moves an affine transform through the graph until layers have absorbed it, and plans the edit.

A pending transform on an edge means that the consumer must apply it to the tensor first. Each move replaces
some transforms by others that give the same result. So once none is left, the edit is exact, whatever the order was.
"""

from collections.abc import Mapping
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.linear import Linear
from bnfold.graph.nodes import attribute, op, readers, reads, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.layers import data_index, needs_add
from bnfold.graph.view import ModelView
from bnfold.rewrite.edit import Edge, Edit
from bnfold.rewrite.propagate.rules.base import Moves, Site, Transforms, is_absorber, rule_for

# The order of the moves. Joins come last, so that transforms on parallel paths meet there.
_FORWARD, _BACKWARD, _BACKWARD_INTO_LAYER, _FORWARD_INTO_JOIN = range(4)
_MOST_RETURNS = 4  # to the node that is being removed
_MOST_VISITS = 8  # for each node of the model


class Crossing(NamedTuple):
    """A move across a node, or into its parameters."""

    node: ir.Node
    forward: bool
    arriving: Transforms
    leaving: Moves


class Pull(NamedTuple):
    """A move from `reader` into the producer of a tensor. The tensor's other readers then have to undo it."""

    reader: ir.Node
    value: ir.Value
    transform: Affine
    undone_by: ir.Node | None  # the first of those


def rescale(model: ModelView, value: ir.Value, transform: Affine) -> Edit:
    """The edit after which a tensor holds `transform(tensor)`, while the model's outputs stay as they are."""
    propagation = Propagation(model, value, transform, IDENTITY.undoing(transform))
    while not propagation.is_done:
        propagation.move()
    return propagation.finish()


class Propagation:
    """Has the producers of a tensor apply `backward` to it, and its readers then apply `forward`.

    With `removing`, the tensor's own producer is an affine node that counts as gone: the two transforms make up for it.
    `barriers` are nodes that must stay as they are, each with the reason. Every method may raise Blocked.
    """

    def __init__(
        self,
        model: ModelView,
        value: ir.Value,
        backward: Affine,
        forward: Affine,
        removing: bool = False,
        barriers: Mapping[ir.Node, str] = {},
    ) -> None:
        if (producer := value.producer()) is None:
            raise Blocked(f"'{value.name}' is an input of its graph", Cause.INTERFACE)
        self.model, self.value, self.backward, self.forward = model, value, backward, forward
        self.removed = producer if removing else None
        self.edit = Edit()
        self.visited: list[ir.Node] = []
        self.history: list[Crossing | Pull] = []  # for the policies, which judge the finished edit
        self.at = producer  # where the latest move was made or blocked
        self._barriers = barriers
        self._going_back: dict[Edge, Affine] = {}
        self._going_on: dict[ir.Node, Transforms] = {}
        self._queue: list[tuple[int, float, int, ir.Node, int | None]] = []
        self._serial = count()

    @property
    def is_done(self) -> bool:
        return bool(self.visited) and not self._going_back and not any(self._going_on.values())

    def move(self) -> None:
        """Make the next move. A caller may make a few at a time, to find the shortest of several propagations."""
        try:
            if not self.visited:
                return self._begin()
            *_, node, index = heappop(self._queue)
            if index is None and (transforms := self._going_on.pop(node, None)):
                self._cross(node, transforms, forward=True)
            elif index is not None and (transform := self._going_back.pop((node, index), None)):
                self._pull(node, index, transform)
        except Blocked as blocked:
            raise self.blame(self.at, blocked) from None

    def finish(self) -> Edit:
        """The edit, provided that each node's type can hold the numbers that it has absorbed."""
        try:
            for node, parameters in self.edit.parameters.items():
                self.model.check_parameters(node, parameters)
            for (node, index), constant in self.edit.inputs.items():
                self.model.precision(required(node, index)).check_array(np.asarray(constant))
        except Blocked as blocked:
            raise self.blame(node, blocked) from None
        return self.edit

    def blame(self, node: ir.Node, blocked: Blocked) -> Blocked:
        """The same obstacle, as a whole sentence about a node."""
        return Blocked(
            f"{'it' if node is self.removed else self.model.origins.describe(node)} {blocked}", blocked.cause
        )

    def _begin(self) -> None:
        producer, index = self.at, self.value.index() or 0
        self._cross(producer, {index: self.backward}, forward=False)
        self._send(producer, Moves(outputs={index: self.forward}))

    def _cross(self, node: ir.Node, transforms: Transforms, forward: bool) -> None:
        self.at = node
        self.visited.append(node)
        if len(self.visited) > _MOST_VISITS * len(self.model.origins) + _MOST_RETURNS:
            raise Blocked("would get the transform back, again and again")
        if node is self.removed:
            return self._send(node, self._bypass(node, transforms, forward))
        moves = self._moves_across(Site(self.model, node, forward), transforms)
        self.history.append(Crossing(node, forward, transforms, moves))
        self._send(node, moves)

    def _bypass(self, node: ir.Node, transforms: Transforms, forward: bool) -> Moves:
        if self.visited.count(node) > _MOST_RETURNS:
            raise Blocked("would get its own transform back, again and again")
        (transform,) = transforms.values()
        data = int(self.model.analysis.is_constant(node.inputs[0]) and has(node, Tag.ARITHMETIC))
        return Moves(outputs={0: transform}) if forward else Moves(inputs={data: transform})

    def _moves_across(self, site: Site, transforms: Transforms) -> Moves:
        node = site.node
        self.model.check_editable(node)
        if node in self._barriers:
            raise Blocked(self._barriers[node])
        if is_absorber(node) or (site.forward and has(node, Tag.RECURRENT)):
            return _absorb(site, transforms, self.edit)
        if has(node, Tag.QUANTIZATION):
            raise Blocked("quantizes an activation", Cause.QUANTIZED)
        rule = rule_for(node)
        self.model.precision(node.outputs[0])
        return rule(site, transforms)

    def _pull(self, reader: ir.Node, index: int, transform: Affine) -> None:
        """Make a tensor's producer apply the transform, and the tensor's other readers undo it."""
        self.at, value = reader, required(reader, index)
        if self.model.analysis.is_constant(value):
            return _absorb_in_constant(self.model, (reader, index), transform, self.edit)
        if (producer := value.producer()) is None:
            raise Blocked(f"reads '{value.name}', an input of its graph", Cause.INTERFACE)
        if not transform.fits(self.model.analysis.shape(value)):
            raise Blocked(f"broadcasts '{value.name}' along the channels, or their number is dynamic", Cause.DYNAMIC)
        self.at = producer
        self._change(value, transform)
        undone_by, inverse = None, None
        for edge in reads(value):
            if edge == (reader, index):
                continue
            if (waiting := self._take(edge)) is IDENTITY:
                left = inverse = inverse or IDENTITY.undoing(transform)
            else:
                left = waiting.undoing(transform)
            if undone_by is None and not left.is_identity:
                undone_by = edge[0]
            self._put(edge, left, forward=True)
        self.history.append(Pull(reader, value, transform, undone_by))
        self._cross(producer, {value.index() or 0: transform}, forward=False)

    def _send(self, node: ir.Node, moves: Moves) -> None:
        """Put transforms on the edges around a node."""
        for index, transform in moves.inputs.items():
            if not transform.is_identity:
                self._put((node, index), self._take((node, index)).then(transform), forward=False)
        for index, transform in moves.outputs.items():
            if not transform.is_identity:
                self._change(node.outputs[index], transform)
                for edge in reads(node.outputs[index]):
                    self._put(edge, transform.then(self._take(edge)), forward=True)

    def _take(self, edge: Edge) -> Affine:
        return self._going_back.pop(edge, None) or self._going_on.get(edge[0], {}).pop(edge[1], IDENTITY)

    def _put(self, edge: Edge, transform: Affine, forward: bool) -> None:
        node, index = edge
        if transform.is_identity:
            return
        if forward:
            self._going_on.setdefault(node, {})[index] = transform
            is_join = (has(node, Tag.SUM) or op(node) in ("Mul", "Concat")) and len(node.inputs) > 1
            order = (_FORWARD_INTO_JOIN if is_join else _FORWARD, self.model.origins[node].place[0])
        else:
            self._going_back[edge] = transform
            producer = required(node, index).producer()
            place = np.inf if producer is None else self.model.origins[producer].place[0]
            order = (_BACKWARD_INTO_LAYER, place) if is_absorber(producer) else (_BACKWARD, -place)
        heappush(self._queue, (*order, next(self._serial), node, None if forward else index))

    def _change(self, value: ir.Value, transform: Affine) -> None:
        """Record that a tensor gets other numbers."""
        if value.is_graph_output():
            raise Blocked(f"gives '{value.name}', an output of its graph", Cause.INTERFACE)
        if not transform.is_finite:
            raise Blocked("would need a scale of zero undone")
        if not transform.fits(self.model.analysis.shape(value)):
            raise Blocked("gives a tensor whose size along the channels is not known", Cause.DYNAMIC)
        self.edit.changed[value] = None


def _absorb(site: Site, transforms: Transforms, edit: Edit) -> Moves:
    """End a transform in a layer or a BatchNorm. A MatMul has no bias, so it hands a shift on to the Add after it."""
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


def _absorb_in_constant(model: ModelView, edge: Edge, transform: Affine, edit: Edit) -> None:
    node, index = edge
    old = np.asarray(edit.inputs[edge] if edge in edit.inputs else model.analysis.constant(required(node, index)))
    sizes = {axis - old.ndim: length for axis, length in enumerate(old.shape) if length > 1}
    can_broadcast = has(node, Tag.ARITHMETIC, Tag.SUM) and sizes.items() <= transform.sizes.items()
    if not (transform.fits(old.shape) or can_broadcast):
        raise Blocked("has a constant that varies along another axis")
    edit.inputs[edge] = transform(old)
