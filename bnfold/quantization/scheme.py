"""The steps, scales and zero points for one choice of int8 operations, with the noise that is to be expected."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import IDENTITY, Affine, along
from bnfold.algebra.statistics import Statistics
from bnfold.algebra.steps import Activation, Reader, Steps, choose_steps
from bnfold.graph.nodes import op, readers
from bnfold.quantization import costs
from bnfold.quantization.operations import Kind, Operation
from bnfold.quantization.regions import Regions
from bnfold.quantization.sensitivity import Sensitivities
from bnfold.quantization.subject import Subject

# HardSwish is zero below -3, and SiLU nearly so below -8. So their inputs need no range beyond that.
_HARDSWISH_FLOOR, _SILU_FLOOR = 3.0, 8.0
# With one step for all channels, the small ones round to zero. That costs several times the SNR of white noise.
_DROWNING = 4.0


class Grid(NamedTuple):
    scale: float
    zero_point: int


@dataclass
class Scheme:
    operations: list[Operation]  # those in int8
    carriers: set[ir.Node]  # float nodes that work on the scaled tensors as they are
    gains: dict[ir.Value, Affine] = field(default_factory=dict)  # what makes all channels of a tensor fit one grid
    grids: dict[ir.Value, Grid] = field(default_factory=dict)
    noise: dict[ir.Value | Operation, float] = field(default_factory=dict)  # by tensor, and by layer for its weights

    def gain(self, value: ir.Value) -> Affine:
        return self.gains.get(value, IDENTITY)


class _Problem(NamedTuple):
    """The quantized tensors of one region, and the int8 layers that read them."""

    activations: dict[ir.Value, Activation]
    layers: list[Operation]

    def with_one_step(self) -> "_Problem":
        alike = {value: each._replace(groups=0 * each.groups) for value, each in self.activations.items()}
        return _Problem(alike, self.layers)


class Designer:
    """Makes a scheme for any choice of operations. Regions are solved one by one, and their solutions are cached."""

    def __init__(
        self, subject: Subject, statistics: Mapping[ir.Value, Statistics], sensitivities: Sensitivities
    ) -> None:
        self._subject, self._statistics, self._sensitivities = subject, statistics, sensitivities
        self._solved: dict[object, Steps] = {}

    def design(self, operations: list[Operation], price: float) -> Scheme:
        """`price` is how many nanoseconds it is worth to avoid noise as strong as the signal."""
        regions = Regions(self._subject, operations, self._statistics)
        scheme = Scheme(operations, regions.carriers)
        gated = [each for each in operations if each.kind is Kind.GATE]
        quantized = {value for each in operations for value in each.quantized} - {each.inputs[1] for each in gated}
        makers = {value: each for each in operations for value in each.outputs}
        before_silu = {each.inputs[0] for each in operations if op(each.node) == "Sigmoid"}
        layers: dict[ir.Value, list[Operation]] = defaultdict(list)
        for each in operations:
            layers[each.inputs[0]] += [each] if each.layer else []

        for region in regions.all:
            if not (tensors := [value for value in region if value in quantized]):
                continue
            groups = np.unique(np.concatenate([regions.groups[value] for value in tensors]))
            grids = list(dict.fromkeys(regions.grids[value] for value in tensors))
            activations = {
                value: Activation(
                    self._needed(value),
                    self._sensitivities[value],
                    np.searchsorted(groups, regions.groups[value]),
                    grids.index(regions.grids[value]),
                    (makers[value].ceiling if value in makers else None) or math.inf,
                )
                for value in tensors
            }
            problem = _Problem(activations, [each for value in tensors for each in layers[value]])
            # Per-channel steps cost an extra Mul on each border. That is free on an int8 result with several readers,
            # which gets a node of its own in any case, to keep onnxruntime from fusing across it.
            borders = [x for x in region if x in regions.borders and not (x in makers and len(readers(x)) > 1)]
            borders += (x for x in tensors if x in before_silu)
            size = sum(costs.elements(self._statistics.get(value, self._statistics[tensors[0]])) for value in borders)
            if size and self._is_one_step_enough(problem, costs.RESCALING * size / price):
                self._adopt(scheme, problem.with_one_step())
                continue
            relative = self._adopt(scheme, problem).relative
            for value in region:
                places = np.searchsorted(groups, regions.groups[value]).clip(max=groups.size - 1)
                gain = np.where(groups[places] == regions.groups[value], 1 / relative[places], 1)
                scheme.gains[value] = along(self._subject.channels.axis(value), gain)
        for each in gated:
            self._design_gate(scheme, each)
        return scheme

    def _is_one_step_enough(self, problem: _Problem, allowed_noise: float) -> bool:
        return _DROWNING * (self._solve(problem.with_one_step()).noise - self._solve(problem).noise) < allowed_noise

    def _design_gate(self, scheme: Scheme, operation: Operation) -> None:
        """A gated Mul's data and result may have different steps. Its gate is then scaled by their ratio."""
        data, gate = operation.inputs
        scheme.gains[gate] = gain = scheme.gain(operation.outputs[0]).undoing(scheme.gain(data))
        factors = gain.scale.ravel()
        statistics, sensitivity = self._statistics[gate].times(factors), self._sensitivities[gate] / factors**2
        self._adopt(
            scheme, _Problem({gate: Activation(statistics, sensitivity, np.zeros(sensitivity.size, int), 0)}, [])
        )

    def _adopt(self, scheme: Scheme, problem: _Problem) -> Steps:
        steps = self._solve(problem)
        for value, activation in problem.activations.items():
            scheme.grids[value] = Grid(float(steps.scales[activation.grid]), int(steps.zero_points[activation.grid]))
        scheme.noise |= zip(problem.activations, steps.activation_noise, strict=True)
        scheme.noise |= zip(problem.layers, steps.weight_noise, strict=True)
        return steps

    def _solve(self, problem: _Problem) -> Steps:
        tensors, activations = list(problem.activations), list(problem.activations.values())
        settings = ((each.groups.tobytes(), each.sensitivity[0], each.grid, each.ceiling) for each in activations)
        if (key := (*tensors, *problem.layers, *settings)) not in self._solved:
            reading = [
                Reader.of(tensors.index(each.inputs[0]), each.layer, self._sensitivities.before_activation(each))
                for each in problem.layers
                if each.layer
            ]
            self._solved[key] = choose_steps(activations, reading)
        return self._solved[key]

    def _needed(self, value: ir.Value) -> Statistics:
        """A tensor's statistics, less the range that its readers have no use for."""
        statistics, following = self._statistics[value], sorted(readers(value), key=op)
        kinds = [] if value.is_graph_output() else list(map(op, following))
        if kinds == ["HardSwish"]:
            return replace(statistics, below=statistics.below.within(_HARDSWISH_FLOOR))
        if kinds == ["Mul", "Sigmoid"] and readers(following[1].outputs[0]) == following[:1]:
            return replace(statistics, below=statistics.below.within(_SILU_FLOOR))
        return statistics
