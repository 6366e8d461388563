"""Timing two models side by side, with a confidence interval for the speed-up."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.runtime import Feeds
from bnfold.check.workers import SMALL_MODEL_BYTES, two_at_a_time
from bnfold.commands.timing.providers import CPU, ProviderRuntime, nodes_by_provider
from bnfold.commands.timing.runner import Runner
from bnfold.errors import BadInput, CheckFailed, CouldNotVerify
from bnfold.files.load import ModelFile
from bnfold.reports import Latency, Timing

_log = logging.getLogger("bnfold")

_NOISE = 1.02  # smaller differences do not repeat from one process to the next
_SHORTFALL = 1.05  # a gate passes once a shortfall this large is ruled out, so that equal models pass a gate of 1
_CAUTION = 2  # how many times its usual margin the interval must miss a gate by, for the gate to fail

# Two sessions of one model differ by a percent or so, depending on where their memory lies. So each block of runs
# has sessions of its own, and the confidence interval is taken over the blocks.
_FEWEST_BLOCKS, _USUAL_BLOCKS = 3, 5
_GATE_SECONDS = 60  # how much longer to measure while the interval does not decide a gate
_BLOCK_SECONDS = 0.3
_ROUNDS = range(3, 400)  # the fewest and the most in a block
_WARM_UP_SECONDS = 0.02


@dataclass(frozen=True)
class Contestant:
    file: ModelFile
    feeds: Feeds


def check_min_speedup(min_speedup: float | None) -> None:
    if min_speedup is not None and not 0 < min_speedup < math.inf:
        raise BadInput(f"--min-speedup must be a number above 0, not {min_speedup}")


def require_speedup(timing: Timing, min_speedup: float | None, report: object) -> None:
    """The gate of `--min-speedup`. Raises CheckFailed or, if the timings cannot tell, CouldNotVerify, with `report`."""
    if min_speedup is None or (reached := _reaches(timing, min_speedup)):
        return
    if reached is None:
        low, high = _gate_interval(timing)
        raise CouldNotVerify(
            f"the timings are too noisy for --min-speedup {min_speedup:g}: the speed-up is between {low:.2f}x and"
            f" {high:.2f}x. Try again on a quieter machine",
            report,
        )
    raise CheckFailed(f"the speed-up of {timing.speedup:.2f}x is below --min-speedup {min_speedup:g}", report)


def _reaches(timing: Timing, min_speedup: float) -> bool | None:
    """None if the interval is too wide to tell."""
    low, high = _gate_interval(timing)
    if high * _NOISE < min_speedup:
        return False
    return True if low * _SHORTFALL >= min_speedup else None


def _gate_interval(timing: Timing) -> tuple[float, float]:
    """The interval with a wider upper half.

    The gate is tested after every block, so the plain 95% interval would fail equal models in up to one run of twenty.
    """
    low, high = timing.interval
    return low, timing.speedup * (high / timing.speedup) ** _CAUTION


def race(contestants: Sequence[Contestant], runtime: ProviderRuntime, min_speedup: float | None = None) -> Timing:
    """Time block after block, until the interval decides which model is faster and whether the gate passes."""
    blocks, deadline = [], math.inf
    for number in count(1):
        _log.info("timing with the optimizer %s (block %d)", "on" if runtime.optimize else "off", number)
        order = 1 if number % 2 else -1
        runners: list[Runner] = []  # frees the last block's sessions before the next ones are built
        runners += _start(contestants[::order], runtime)
        blocks.append(_time_block(runners)[:, ::order])
        if number < _FEWEST_BLOCKS:
            continue
        timing = summarize(blocks)
        if number == _USUAL_BLOCKS:
            deadline = time.perf_counter() + _GATE_SECONDS
        if min_speedup is None:
            if number == _USUAL_BLOCKS or _has_clear_verdict(timing):
                break
        elif _reaches(timing, min_speedup) is not None or time.perf_counter() >= deadline:
            break
    before, after = (
        replace(latency, nodes=nodes_by_provider(runner.session), on_device=runner.on_device)
        for latency, runner in zip((timing.before, timing.after), runners[::order], strict=True)
    )
    return replace(timing, before=before, after=after)


def _has_clear_verdict(timing: Timing) -> bool:
    low, high = timing.interval
    return timing.verdict != "no measurable difference" or 1 / _NOISE <= low <= high <= _NOISE


def _start(contestants: Sequence[Contestant], runtime: ProviderRuntime) -> list[Runner]:
    """Load and warm up the models, which for a deep one takes longer than timing it."""

    def start(contestant: Contestant) -> Runner:
        runner = Runner(runtime.open(contestant.file), contestant.feeds)
        deadline = time.perf_counter() + _WARM_UP_SECONDS
        while time.perf_counter() < deadline:  # after its first run, onnxruntime needs one more to lay out its memory
            runner.run()
        return runner

    if runtime.on.name == CPU and all(each.file.size <= SMALL_MODEL_BYTES for each in contestants):
        return two_at_a_time(start, contestants)
    return list(map(start, contestants))


def _time_block(runners: list[Runner]) -> Array:
    """Milliseconds [round, model]. The models take turns, so that a busy machine disturbs both alike."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _BLOCK_SECONDS
    while len(rounds) < _ROUNDS.start or (len(rounds) < _ROUNDS.stop and time.perf_counter() < deadline):
        rounds.append([])
        for runner in runners:
            start = time.perf_counter()
            runner.run()
            rounds[-1].append(1000 * (time.perf_counter() - start))
    return np.array(rounds)


def summarize(blocks: list[Array]) -> Timing:
    ratios = np.array([np.median(np.log(block[:, 0] / block[:, 1])) for block in blocks])
    student_t = 1.96 + 2.4 / (len(ratios) - 2)  # its 97.5% quantile, to within 2%
    margin = student_t * ratios.std(ddof=1) / math.sqrt(len(ratios))
    low, speedup, high = np.exp(ratios.mean() + np.array([-margin, 0, margin])).tolist()
    before, after = (
        Latency(float(np.median(runs)), float(np.percentile(runs, 95)), tuple(runs.round(6).tolist()))
        for runs in np.concatenate(blocks).T
    )
    verdict = "faster" if low > _NOISE else "slower" if high < 1 / _NOISE else "no measurable difference"
    return Timing(before, after, speedup, (low, high), verdict)  # type: ignore[arg-type]
