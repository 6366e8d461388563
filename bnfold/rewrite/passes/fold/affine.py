"""Removes a BatchNorm, or arithmetic with a constant, by moving its scale and shift into layers.

    Conv ─> BatchNormalization ─> Relu        becomes        Conv ─> Relu

The transform can go backward, forward, or partly each way. The policies choose among the ways that are exact.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.blocked import Blocked, Cause
from bnfold.algebra.combine import identity
from bnfold.graph.nodes import BATCHNORM, op, required
from bnfold.graph.operators import Tag, tagged
from bnfold.rewrite.edit import Edit, New
from bnfold.rewrite.passes.base import Context, Pass
from bnfold.rewrite.passes.fold.failures import DeadEnds, Refusal
from bnfold.rewrite.policy import file_size, fusions
from bnfold.rewrite.policy.int8 import Noise
from bnfold.rewrite.policy.precision import Gains
from bnfold.rewrite.propagate import Propagation, Pull

BUDGETS = (3, 12, 48, 256)  # nodes visited per round; the propagations take turns, so that a short one wins
_TOO_LONG = Blocked(f"more than {BUDGETS[-1]} nodes would be involved", Cause.NO_GAIN)


class Candidate(NamedTuple):
    """An exact fold that loses no digits."""

    noise: Noise
    gains: Gains
    edit: Edit


Results = dict[Propagation, Candidate | Blocked]


class FoldAffine(Pass):
    name = "batchnorm"
    op_types = tagged(Tag.ARITHMETIC) | {BATCHNORM}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._refusals: dict[ir.Node, Refusal] = {}

    @cached_property
    def _fused(self) -> dict[ir.Node, str]:
        return dict(fusions.fused_constants(self.model))

    @cached_property
    def _dead_ends(self) -> DeadEnds:
        return DeadEnds()

    @cached_property
    def _layers(self) -> int:
        return len(self.model.origins.present(tagged(Tag.LAYER)))

    def plan(self, node: ir.Node) -> Edit | None:
        if (refusal := self._refusals.get(node)) and refusal.still_holds:
            raise refusal.blocked()
        is_norm, found = op(node) == BATCHNORM, self.model.affine_of(node)
        if found is None or (not is_norm and (node in self._fused or fusions.is_parameter(self.analysis, node))):
            return None
        self.model.precision(node.outputs[0])
        source = required(node, found.operand)
        noise, gains, edit = self._choose(node, source, found.transform)
        self.context.precision.spend(gains)
        if noise.is_excessive:
            self.notes.add(f"--require-all folded {self.model.origins.describe(node)}: {noise.description}")
        else:
            self.context.int8.spend(noise)
        edit.replacements[node.outputs[0]] = source
        edit.destinations = [*edit.parameters, *(reader for reader, _ in edit.inputs)]
        edit.counts = {"constants_folded": int(not is_norm)}
        return edit

    def _choose(self, node: ir.Node, source: ir.Value, transform: Affine) -> Candidate:
        results = Results()
        for placements in (_placements(transform), _balanced_placements(transform)):
            ways = (Propagation(self.model, node.outputs[0], *parts, True, self._fused) for parts in placements)
            self._race(node, ways, results)
            if not (best := _least_noisy(results)) or best.noise.is_slight:
                break
        if not best or (best.noise.is_excessive and not self.options.require_all):
            self._refusals[node] = self._refusal(node, source, results)
            raise self._refusals[node].blocked()
        return best

    def _race(self, node: ir.Node, ways: Iterable[Propagation], results: Results) -> None:
        """Advance the propagations in rounds until an acceptable one finishes. They are created lazily."""
        for budget in BUDGETS:
            unfinished = []
            for way in ways:
                results[way] = result = self._advance(node, way, budget)
                if result is _TOO_LONG:
                    unfinished.append(way)
                elif isinstance(result, Candidate) and result.noise.is_slight:
                    return
            if (best := _least_noisy(results)) and not best.noise.is_excessive:
                return
            ways = unfinished

    def _advance(self, node: ir.Node, way: Propagation, budget: int) -> Candidate | Blocked:
        try:
            while not way.is_done:
                if dead_end := self._dead_ends.after(way.visited):
                    return dead_end
                if len(way.visited) > budget:
                    return _TOO_LONG
                way.move()
            return self._judge(node, way)
        except Blocked as blocked:
            return blocked.detached()

    def _judge(self, node: ir.Node, way: Propagation) -> Candidate:
        """Ask each policy about a propagation that has finished, and so is exact."""
        norm = self.model.norm(node) if op(node) == BATCHNORM else None
        if self.options.adjacent_only and not _is_adjacent(node, way):
            raise Blocked("other tensors would change, which --adjacent-only rules out", Cause.OPTION)
        edit = way.finish()
        edit.notes = file_size.check_fold(way, node)
        gains = self.context.precision.check(way, norm)
        noise = Noise() if self.options.float_only else self.context.int8.noise_of(way, node, norm, self._layers)
        return Candidate(noise, gains, edit)

    def _refusal(self, node: ir.Node, source: ir.Value, results: Results) -> Refusal:
        """Any one propagation would suffice, so the obstacle that is easiest to remove is reported as the cause."""
        obstacles, nodes, layers = [], [node], list[ir.Node]()
        for way, result in results.items():
            if isinstance(result, Candidate):  # its noise arises in these, and does not shrink as other nodes go
                layers += (each for each in way.edit.parameters if op(each) != BATCHNORM)
                result = Blocked(result.noise.description, Cause.INT8)
            else:
                nodes += (*way.visited, way.at)
            obstacles.append(self._dead_ends.note(way, result, source, self.model.origins.describe(node)))
        backward, forward, *_ = obstacles
        deciding = max(obstacles, key=lambda blocked: blocked.cause.rank)
        divides = "" if deciding in (backward, forward) else f"; nor part each way, as {deciding}"
        reason = f"cannot go backward, as {backward}; nor forward, as {forward}{divides}"
        return Refusal(Blocked(reason, deciding.cause), self.analysis, nodes, layers)


def _least_noisy(results: Results) -> Candidate | None:
    candidates = (result for result in results.values() if isinstance(result, Candidate))
    return min(candidates, key=lambda each: each.noise, default=None)


def _is_adjacent(node: ir.Node, way: Propagation) -> bool:
    """Whether every tensor that survives the fold keeps its values."""
    is_divided = not (way.backward.is_identity or way.forward.is_identity)
    is_undone = any(isinstance(move, Pull) and move.undone_by is not None for move in way.history)
    return not is_divided and not is_undone and way.edit.changed.keys() <= {*node.inputs, *node.outputs}


def _placements(transform: Affine) -> Iterator[tuple[Affine, Affine]]:
    """Ways to write a transform as a part that goes backward, followed by a part that goes forward."""
    yield transform, IDENTITY
    yield IDENTITY, transform
    scale, shift = transform.scale, transform.shift
    if transform.scales and transform.shifts:
        yield Affine(shift=shift / scale), Affine(scale)
        yield Affine(scale), Affine(shift=shift)
    if (scale < 0).any():  # a Relu or a MaxPool on one side passes only the magnitude
        sign = np.where(scale < 0, -1.0, 1.0)
        yield Affine(sign, shift / abs(scale)), Affine(abs(scale))
        yield Affine(abs(scale)), Affine(sign, shift)


def _balanced_placements(transform: Affine) -> Iterator[tuple[Affine, Affine]]:
    """Half of the scale each way, so that the ranges of neither side's channels spread far."""
    half = Affine(np.sqrt(np.where(transform.scale == 0, 1, abs(transform.scale))))
    rest = transform.undoing(half)
    yield half, rest
    yield Affine(half.scale, transform.shift / rest.scale), Affine(rest.scale)


class AsConv(Pass):
    """Writes a BatchNorm that stays with operators that every accelerator has."""

    name = "as-conv"
    op_types = frozenset({BATCHNORM})
    action = "converted"

    def plan(self, node: ir.Node) -> Edit:
        norm, precision = self.model.norm(node), self.model.precision(node.outputs[0])
        source: ir.Value | New = required(node)
        transform = norm.transform
        if abs(transform.shift).max() > precision.cancellation * norm.output_size:
            # The mean is too large to cancel against a bias, so it goes first, as in the BatchNorm itself.
            mean = along(norm.axis, shift=precision.rounded(norm.mean))
            source, transform = New("Sub", [source, mean.shift]), mean.then(transform)
        layer = identity(norm.mean.size, -1 - norm.axis).after(transform)
        precision.check_layer(layer)
        if layer.window.axes and precision.dtype != np.float64:  # runtimes have no Conv in float64
            result = New("Conv", [source], parameters=layer, like=node)
        else:
            result = New("Add", [New("Mul", [source, transform.scale]), transform.shift])
        return Edit(replacements={node.outputs[0]: result})
