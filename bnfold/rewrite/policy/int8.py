"""How much quantization noise the folds of a model may add, for users who go on to a per-tensor quantizer.

Noise is counted in multiples of what a layer had before. `benchmarks/quantizing.py` measures the outcome with
onnxruntime's quantizer: the estimates err on the high side, by about 2 dB.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra import int8
from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.linear import Linear
from bnfold.algebra.norm import Norm
from bnfold.graph.nodes import attribute, op, required
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.batchnorm import is_part_of_batchnorm
from bnfold.graph.ops.layers import data_index
from bnfold.graph.view import ModelView
from bnfold.rewrite.policy.statistics import statistics_of
from bnfold.rewrite.propagate import Propagation

_SLIGHT = 0.5  # added by one fold, and not worth a search for a better placement
_AT_ONE_PLACE, _IN_A_LONE_LAYER = 3.5, 2.2  # the most in one layer or tensor
_BUDGET_PER_LAYER, _LEAST_BUDGET = 0.3, 3.5  # the most that all folds may add together
_LEEWAY = 2.5  # for a transform without statistics, which is as likely to even the channels out as to spread them


class Noise(NamedTuple):
    """What one fold adds. Of two, the smaller is the better."""

    is_excessive: bool = False
    added: float = 0.0
    description: str = ""

    @property
    def is_slight(self) -> bool:
        return self.added <= _SLIGHT and not self.is_excessive


class Int8Budget:
    """The noise that has been added so far, and the layers that need equalizing to make up for a merge."""

    def __init__(self, model: ModelView) -> None:
        self._model, self._spent = model, 0.0
        self._merged: set[int] = set()  # by position in the original, which later rewrites of a layer keep

    def note_merged(self, layers: list[ir.Node]) -> None:
        """Merging piles branches up in a few large weights, which then set the step of the whole layer."""
        self._merged.update(self._model.origins[layer].position for layer in layers)

    def is_merged(self, layer: ir.Node) -> bool:
        return self._model.origins[layer].position in self._merged

    def spend(self, noise: Noise) -> None:
        self._spent += noise.added

    def noise_of(self, fold: Propagation, removed: ir.Node, norm: Norm | None, layers: int) -> Noise:
        """`norm` is the removed node, if that is a BatchNorm, and `layers` the number in the model."""
        if self._is_routine(fold, removed):
            return Noise()
        norm = norm if norm and norm.has_statistics else None
        ratios, leeway = list(self._noise_ratios(fold, removed, norm)), 1 if norm else _LEEWAY
        worst, node = max(ratios, key=lambda pair: pair[0], default=(1.0, removed))
        added = sum(max(ratio / leeway - 1, 0) for ratio, _ in ratios)
        place = "its input" if node is removed else self._model.origins.describe(node)
        description = f"{place} would get about {10 * math.log10(max(worst, 1)):.0f} dB more noise in int8"
        if worst > leeway * (_AT_ONE_PLACE if layers > 1 or fold.forward.is_identity else _IN_A_LONE_LAYER):
            return Noise(True, added, description)
        is_over_budget = added > _SLIGHT and self._spent + added > max(_LEAST_BUDGET, _BUDGET_PER_LAYER * layers)
        return Noise(is_over_budget, added, f"{description}, on top of what other folds add")

    def _is_routine(self, fold: Propagation, removed: ir.Node) -> bool:
        """Whether it is a BatchNorm or a bias straight after its own layer, which every quantizer would fold itself."""
        analysis = self._model.analysis
        between = (node for node in fold.visited[1:] if node not in fold.edit.parameters)
        is_adjacent = all(
            has(node, Tag.LAYOUT)
            or op(node) == "Dropout"
            or (op(node) == "Add" and any(map(analysis.is_constant, node.inputs)))
            for node in between
        )
        is_simple = is_adjacent and fold.forward.is_identity and len(fold.edit.parameters) == 1
        return is_simple and (fold.backward.scale.size == 1 or is_part_of_batchnorm(analysis, removed))

    def _noise_ratios(self, fold: Propagation, removed: ir.Node, norm: Norm | None) -> Iterator[tuple[float, ir.Node]]:
        if norm and not fold.backward.is_identity:
            yield int8.tensor_loss(norm, fold.backward), removed
        for node, new in fold.edit.parameters.items():
            if isinstance(new, Linear):
                old = self._model.linear(node)
                if new.in_scale is not old.in_scale:
                    yield int8.input_loss(new, self._original_statistics(node, old)), node
                if new.out_scale is not old.out_scale:
                    yield int8.output_loss(old, new, norm, fold.backward), node

    def _original_statistics(self, node: ir.Node, layer: Linear) -> Affine:
        """Those of the layer's input before any fold, so that the noise of several folds adds up."""
        found, is_guess = statistics_of(self._model, required(node, data_index(self._model.analysis, node)))
        found = found.rearranged(np.transpose, 2) if attribute(node, "transA") else found
        absorbed = along(layer.axis, layer.in_scale, layer.in_shift)
        is_known = found.sizes.keys() <= {layer.axis} and not (is_guess and absorbed.scales)
        return found.then(absorbed) if is_known else IDENTITY
