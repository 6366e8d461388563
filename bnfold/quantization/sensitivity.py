"""How much of the noise in each channel of each tensor reaches the model's outputs.

A tensor's sensitivity as a whole is measured: round that tensor alone, and compare the outputs. That needs no
knowledge of the operators on the way. How it divides among the channels follows from the tensor's readers.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array, along, median
from bnfold.algebra.statistics import Statistics
from bnfold.algebra.steps import Activation, choose_steps
from bnfold.check.runtime import Feeds
from bnfold.check.snr import Signal
from bnfold.graph.nodes import op, readers, required
from bnfold.quantization.operations import Kind, Operation
from bnfold.quantization.subject import Copy, Subject

_log = logging.getLogger("bnfold")

_RUNS = 300  # of the model, to be shared among the tensors
_FEWEST_SAMPLES = 2
_LEAST = 1e-12  # a tensor that shows no sensitivity on a few samples may still have some


class Sensitivities(dict[ir.Value, Array]):
    """For each channel, the outputs' noise over their signal if the channel gets white noise of variance 1."""

    def __init__(
        self, subject: Subject, statistics: Mapping[ir.Value, Statistics], samples: Sequence[Feeds], judged: list[str]
    ) -> None:
        self._statistics, self._links = statistics, subject.channels.links
        self._operations = {each.node: each for each in subject.operations}
        self._makers = {each.outputs[0]: each for each in subject.operations}
        tensors = [value for value in subject.tensors() if value in statistics]
        steps = {value: self._likely_steps(value) for value in tensors if self._is_measured(value)}
        measured = _measure(subject, steps, samples, judged)
        for value in reversed(tensors):  # from the outputs back, as each needs those of its readers' results
            shares = sum(self._by_reader(value), self._by_size(value) * (value.is_graph_output() or not value.uses()))
            shares = np.maximum(shares, 1e-6 * median(shares)) if median(shares) else shares + self._by_size(value)
            if value in measured:
                expected = float(np.dot(shares, statistics[value].nonzero * steps[value] ** 2 / 12))
                shares = shares * np.clip(measured[value], _LEAST, 1 / _LEAST) / expected
            self[value] = shares

    def before_activation(self, operation: Operation) -> Array:
        """The sensitivity of an operation's result before its Relu, which removes the noise of what it sets to zero."""
        result = operation.outputs[0]
        return self[result] * (self._statistics[result].nonzero if operation.ceiling else 1)

    def _is_measured(self, value: ir.Value) -> bool:
        """To save runs, the result of a filter or a move is skipped if its readers' weights tell its sensitivity."""
        maker = self._makers.get(value)
        is_border = value.is_graph_output() or not all(map(self._operations.get, readers(value)))
        return is_border or maker is None or maker.kind not in (Kind.FILTER, Kind.MOVE)

    def _likely_steps(self, value: ir.Value) -> Array:
        """The steps that the tensor would get by itself, without regard to its region or to any weights."""
        sensitivity = self._by_size(value)
        steps = choose_steps([Activation(self._statistics[value], sensitivity, np.arange(sensitivity.size), 0)], [])
        return np.asarray(steps.relative * steps.scales)

    def _by_reader(self, value: ir.Value) -> Iterator[Array]:
        """The sensitivity through each reader, taking the noise to be independent across channels and positions."""
        for node in readers(value):
            operation = self._operations.get(node)
            if operation and operation.layer:
                layer = operation.layer
                energies = np.square(layer.scaled_weights(np.float32))
                energies = energies.reshape(*layer.weights.shape[:3], -1)
                after = self.before_activation(operation).reshape(layer.groups, -1)
                yield np.einsum("goik,go->gi", energies, after).ravel()
            elif operation and operation.kind in (Kind.ADD, Kind.MOVE, Kind.MEAN):
                yield self._passed_on(value, operation)
            else:
                yield self._in_proportion(value, node)

    def _passed_on(self, value: ir.Value, operation: Operation) -> Array:
        shares = np.zeros(self._statistics[value].mean.size)
        for link in self._links[operation.node]:
            if link.source is value:
                after = self[link.target] if operation.kind is Kind.MOVE else self.before_activation(operation)
                shares += np.bincount(link.taken, after[link.given], shares.size)
        return shares / self._statistics[value].positions if operation.kind is Kind.MEAN else shares

    def _in_proportion(self, value: ir.Value, node: ir.Node) -> Array:
        """An activation function or a gate is taken to shrink a channel's noise as much as its signal."""
        own, result = self._statistics[value], node.outputs[0]
        for _ in range(8):  # a GELU that is spelled out has five nodes
            if result not in self and (following := readers(result)) and following[0].outputs:
                result = following[0].outputs[0]
        if result not in self or self[result].size != own.mean.size:
            return self._by_size(value)
        is_gate = own.positions < self._statistics[result].positions
        before, after = (each.power if is_gate else each.variance for each in (own, self._statistics[result]))
        return np.asarray(self[result] * after / np.maximum(before, 1e-30))

    def _by_size(self, value: ir.Value) -> Array:
        """Where nothing is known of a reader, small channels are taken to matter as much as large ones."""
        variance = self._statistics[value].variance
        return np.asarray(1 / (variance + 0.1 * (median(variance) or variance.mean() or 1)) / variance.size)


def _measure(
    subject: Subject, steps: Mapping[ir.Value, Array], samples: Sequence[Feeds], judged: list[str]
) -> dict[ir.Value, float]:
    """The outputs' noise, if one tensor at a time is rounded to these steps.

    Random noise would not do. Where many small values all round the same way, as after a pool or a gate, the noise is
    ten times as large. One session does it all: each tensor has an input added to it, which is its rounding error
    when it is its turn, and otherwise a single zero.
    """
    copy = Copy(subject)
    by_name = {value.name: value for value in copy.values.values()}
    outputs, silence, probes = [_logits(by_name[name]) for name in judged], Feeds(), {}
    for value in steps:
        tensor, name = copy.values[value], copy.names.fresh(f"{value.name}_error")
        rank = len(subject.view.analysis.shape(value) or ())
        copy.model.graph.inputs.append(probe := ir.val(name, ir.DataType.FLOAT, [None] * rank))
        uses, noisy = tensor.uses(), copy.add(None, "Add", tensor, probe)
        for node, index in uses:
            node.replace_input_with(index, noisy)
        outputs = [noisy if each is tensor else each for each in outputs]
        probes[value] = name, noisy
        silence[name] = np.zeros([1] * rank, np.float32)
    session = copy.open(list(dict.fromkeys([*outputs, *(noisy for _, noisy in probes.values())])))

    names = [str(value.name) for value in outputs]
    clean = [session.run(feeds | silence, names) for feeds in samples]
    count = min(max(_RUNS // len(probes), _FEWEST_SAMPLES), len(samples))
    signal, measured = Signal(clean), dict.fromkeys(probes, 0.0)
    for number, feeds in enumerate(samples[:count]):
        tensors = session.run(feeds | silence)
        for index, (value, (name, noisy)) in enumerate(probes.items()):
            _log.info(
                "measuring sensitivity", extra={"done": number * len(probes) + index, "total": count * len(probes)}
            )
            step = along(subject.channels.axis(value), steps[value]).scale.astype(np.float32)
            exact = tensors.pop(str(noisy.name))
            result = session.run(feeds | silence | {name: np.rint(exact / step) * step - exact}, names)
            measured[value] += sum(signal.noise([result], start=number).values()) / count
    return measured


def _logits(output: ir.Value) -> ir.Value:
    """The input of a last Softmax or Sigmoid. Probabilities react to noise on too few samples to be measured on two."""
    maker = output.producer()
    return required(maker) if maker is not None and op(maker) in ("Softmax", "Sigmoid") else output
