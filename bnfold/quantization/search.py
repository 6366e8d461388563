"""From a float model and data to the fastest int8 model that is accurate enough."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bnfold.check.lossy import Judge, judged_tensors
from bnfold.check.outputs import Candidate
from bnfold.check.snr import decibels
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

# At a price of 4, avoiding noise of 1% of the signal is worth 4% more time.
_BOLD_PRICES, _USUAL_PRICE = (1.0, 2.0), 4.0
_SPARE_DECIBELS = 3.0
_SURPRISE = 1.5  # decibels by which a result may fall short of its estimate
_PRICE_FACTOR = 1.5
_MOST_PRICES = 100
_BONUSES = [0.01 * 2**power for power in range(40)]  # nanoseconds that a weight in int8 may be worth
_WANTED_SHARE = 0.75  # of the weights, in a model that int8 can only make smaller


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
    """Noise has a price in time. The higher it is, the more operations stay in float, the noisiest first."""

    def __init__(self, subject: Subject, split: Split) -> None:
        self._subject = subject
        _require_layers(subject)
        used = {value for each in subject.operations for value in (*each.inputs, *each.outputs)}
        judged = judged_tensors(subject.document.model, subject.view.analysis)
        original = Candidate(subject.document.file, subject.runtime)
        samples = split.calibration(sum(array.nbytes for array in original.run(judged, [split.first])[0].values()))
        self._statistics = calibrate(subject, [x for x in subject.tensors() if x in used], samples)
        observed = self._statistics.keys()
        subject.operations[:] = [each for each in subject.operations if observed >= {*each.inputs, *each.outputs}]
        outputs = [str(value.name) for value in subject.graph.outputs]
        self._judge = Judge(original, judged, outputs, split.held_out)
        first, *others = self._judge.wanted
        if others and all(np.array_equal(each[name], first[name]) for each in others for name in judged):
            raise CouldNotVerify("the model gives the same result for every sample: check how the data is scaled")
        _require_layers(subject)
        sensitivities = Sensitivities(subject, self._statistics, split.examples, judged)
        _log.info("choosing steps and layers", extra={"total": None})
        self._designer = Designer(subject, self._statistics, sensitivities)
        self._noise = self._designer.design(subject.operations, price=math.inf).noise
        self._time = sum(costs.time_of(each, self._statistics).in_int8 for each in subject.operations)
        self._latest: tuple[object, Result] | None = None
        self._bonus = 0.0
        self.gains_speed = bool(_layers_among(self._select(_USUAL_PRICE * self._time)))
        if not self.gains_speed:
            self._aim_for_size()

    def _aim_for_size(self) -> None:
        """No layer is worth it for speed. So reward each weight in int8 just enough to bring most of them there."""
        wanted = _WANTED_SHARE * _weights_in(self._subject.operations)
        for bonus in _BONUSES:
            self._bonus = bonus
            if _weights_in(self._select(_USUAL_PRICE * self._time)) >= wanted:
                return

    def best(self, min_snr: float) -> Result:
        """The fastest result that reaches `min_snr`, or else the most accurate.

        Below the usual price the last layers gain little time for their noise. Such a result is taken only if it has
        decibels to spare, or is no noisier than the usual one.
        """
        bold: list[Result] = []
        for price in _BOLD_PRICES:
            if _layers_among(operations := self._select(price * self._time)):
                bold.append(self._tried(self._designer.design(operations, price * self._time)))
                if bold[-1].snr >= min_snr + _SPARE_DECIBELS:
                    return bold[-1]
        usual = self._first_to_reach(min_snr)
        return next((each for each in bold if each.snr >= usual.snr), usual)

    def _first_to_reach(self, min_snr: float) -> Result:
        best, allowed = None, math.inf
        for scheme in self._schemes():
            expected = sum(scheme.noise.values())
            if best and expected >= allowed:
                continue
            result = self._tried(scheme)
            best = result if not best or result.snr > best.snr else best
            if result.snr >= min_snr:
                break
            # The estimates rank schemes well, but may be several decibels off. So the next scheme is picked by how much
            # quieter than this one it should be: by half of what is missing, so as not to overshoot.
            allowed = expected * 10 ** (-min((min_snr - result.snr) / 2, 6) / 10)
        assert best
        return best

    def _schemes(self) -> Iterator[Scheme]:
        """At least one scheme: those from the usual price upward, for as long as some layer is left in int8."""
        price = _USUAL_PRICE * self._time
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
        """Two prices often lead to the same scheme, which is then not checked again."""
        key = tuple(scheme.operations), tuple(scheme.gains)
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._with_enough_steps(scheme)
        return self._latest[1]

    def _with_enough_steps(self, scheme: Scheme) -> Result:
        """To save a Mul, a scheme may give all channels of a tensor one step. Small channels then round to zero.

        That can add far more noise than was estimated, so in that case steps for each channel are tried everywhere.
        """
        result = self._checked(scheme)
        if result.snr > decibels(sum(scheme.noise.values())) - _SURPRISE:
            return result
        finer = self._designer.design(scheme.operations, price=math.inf)
        if finer.gains.keys() == scheme.gains.keys():
            return result
        other = self._checked(finer)
        return other if other.snr > result.snr + _SURPRISE else result

    def _checked(self, scheme: Scheme) -> Result:
        _log.info("checking the int8 model")
        file = qdq.write(self._subject, self._statistics, scheme)
        outputs = self._judge.fidelity(Candidate(file, self._subject.runtime))
        return Result(file, outputs, len(_layers_among(scheme.operations)), tuple(self._float_layers(scheme)))

    def _float_layers(self, scheme: Scheme) -> Iterator[FloatLayer]:
        subject, in_int8 = self._subject, {each.node for each in scheme.operations}
        possible, faster = ({each.node for each in some} for some in (subject.operations, self._select(0)))
        for node in walk(subject.graph):
            if not has(node, Tag.LAYER, Tag.RECURRENT) or node in in_int8:
                continue
            if node in possible:
                reason = "int8 would add too much noise" if node in faster else "float is faster"
            else:
                reason = subject.obstacle(node)
            yield FloatLayer(name_of(node), node.op_type, reason)


def _layers_among(operations: list[Operation]) -> list[Operation]:
    return [each for each in operations if each.kind is Kind.LAYER]


def _weights_in(operations: list[Operation]) -> int:
    return sum(each.layer.cost for each in _layers_among(operations) if each.layer)


def _require_layers(subject: Subject) -> None:
    if _layers_among(subject.operations):
        return
    reasons = dict.fromkeys(subject.obstacle(node) for node in walk(subject.graph) if has(node, Tag.LAYER))
    why = f"its layers must stay in float ({'; '.join(reasons)})" if reasons else "it has no Conv, Gemm or MatMul"
    raise BadInput(f"there is nothing to quantize in the model: {why}")
