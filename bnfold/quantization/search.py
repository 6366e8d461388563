"""From a float model and data to the fastest int8 model that is accurate enough."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bnfold.check.lossy import Judge, judged_tensors
from bnfold.check.outputs import Candidate
from bnfold.errors import BadInput, CouldNotVerify
from bnfold.files.load import ModelFile
from bnfold.graph.nodes import name_of, walk
from bnfold.graph.operators import Tag, has
from bnfold.quantization import costs, qdq
from bnfold.quantization.calibration import calibrate
from bnfold.quantization.holdout import Split
from bnfold.quantization.operations import Kind, Operation
from bnfold.quantization.scheme import Designer, Scheme
from bnfold.quantization.selection import select
from bnfold.quantization.sensitivity import Sensitivities
from bnfold.quantization.subject import Subject
from bnfold.reports import Fidelity, FloatLayer

_log = logging.getLogger("bnfold")

_FIRST_PRICE = 4.0  # at first, avoiding noise of 1% of the signal is worth 4% more time
_PRICE_FACTOR = 1.5
_MOST_PRICES = 100
_BONUS = 10.0  # enough for any layer to go into int8, if nothing would for its speed


@dataclass(frozen=True)
class Result:
    file: ModelFile
    outputs: tuple[Fidelity, ...]
    int8_layers: int
    float_layers: tuple[FloatLayer, ...]

    @property
    def snr(self) -> float:
        return min(each.snr_db for each in self.outputs)


class Search:
    """Noise has a price in time. The higher it is, the more operations stay in float, the most harmful first."""

    def __init__(self, subject: Subject, split: Split) -> None:
        self._subject = subject
        _require_layers(subject)
        used = {value for each in subject.operations for value in (*each.inputs, *each.outputs)}
        self._statistics = calibrate(subject, [x for x in subject.tensors() if x in used], split.calibration())
        observed = self._statistics.keys()
        subject.operations[:] = [each for each in subject.operations if observed >= {*each.inputs, *each.outputs}]
        judged = judged_tensors(subject.document.model, subject.view.analysis)
        outputs = [str(value.name) for value in subject.graph.outputs]
        self._judge = Judge(Candidate(subject.document.file, subject.runtime), judged, outputs, split.held_out)
        first, *others = self._judge.wanted
        if others and all(np.array_equal(each[name], first[name]) for each in others for name in judged):
            raise CouldNotVerify("the model gives the same result for every sample: check how the data is scaled")
        _require_layers(subject)
        self._designer = Designer(
            subject, self._statistics, Sensitivities(subject, self._statistics, split.examples, judged)
        )
        self._noise = self._designer.design(subject.operations, price=float("inf")).noise
        self._time = sum(costs.time_of(each, self._statistics).in_int8 for each in subject.operations)
        self._bonus = 0.0
        if not _layers_among(self._select(_FIRST_PRICE * self._time)):
            self._bonus = _BONUS

    def best(self, min_snr: float) -> Result:
        """The first result that reaches `min_snr`, or else the most accurate."""
        results: list[Result] = []
        allowed = float("inf")
        for scheme in self._schemes():
            if (expected := sum(scheme.noise.values())) >= allowed:
                continue
            _log.info("checking the int8 model")
            results.append(self._tried(scheme))
            if (missing := min_snr - results[-1].snr) <= 0:
                return results[-1]
            # Estimates rank schemes better than they tell their noise, so the next must be quieter than this one.
            allowed = expected * 10 ** (-min(missing / 2, 6) / 10)
        return max(results, key=lambda each: each.snr)

    def _schemes(self) -> Iterator[Scheme]:
        """At ever higher prices, for as long as some layer is left in int8. The first always has one."""
        price = _FIRST_PRICE * self._time
        if not _layers_among(self._select(price)):
            yield self._designer.design(self._select(0), price)
        for _ in range(_MOST_PRICES):
            if not _layers_among(operations := self._select(price)):
                return
            yield self._designer.design(operations, price)
            price *= _PRICE_FACTOR

    def _select(self, price: float) -> list[Operation]:
        return select(self._subject.operations, self._statistics, self._noise, price, self._bonus)

    def _tried(self, scheme: Scheme) -> Result:
        file = qdq.write(self._subject, self._statistics, scheme)
        layers = _layers_among(scheme.operations)
        return Result(
            file,
            self._judge.fidelity(Candidate(file, self._subject.runtime)),
            len(layers),
            tuple(self._float_layers(scheme)),
        )

    def _float_layers(self, scheme: Scheme) -> Iterator[FloatLayer]:
        subject, in_int8 = self._subject, {each.node for each in scheme.operations}
        possible, faster = ({each.node for each in some} for some in (subject.operations, self._select(0)))
        for node in walk(subject.graph):
            if not has(node, Tag.LAYER) or node in in_int8:
                continue
            if node in possible:
                reason = "int8 would add too much noise" if node in faster else "float is faster"
            else:
                reason = subject.obstacle(node)
            yield FloatLayer(name_of(node), node.op_type, reason)


def _layers_among(operations: list[Operation]) -> list[Operation]:
    return [each for each in operations if each.kind is Kind.LAYER]


def _require_layers(subject: Subject) -> None:
    if _layers_among(subject.operations):
        return
    reasons = dict.fromkeys(subject.obstacle(node) for node in walk(subject.graph) if has(node, Tag.LAYER))
    why = f"its layers must stay in float ({'; '.join(reasons)})" if reasons else "it has no Conv, Gemm or MatMul"
    raise BadInput(f"there is nothing to quantize in the model: {why}")
