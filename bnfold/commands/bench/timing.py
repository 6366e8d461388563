"""Timing two models side by side, with a confidence interval for the speed-up."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.runtime import Feeds
from bnfold.commands.bench.providers import ProviderRuntime, nodes_by_provider
from bnfold.commands.bench.runner import Runner
from bnfold.files.load import ModelFile
from bnfold.reports import Latency, Timing

_log = logging.getLogger("bnfold")

NOISE = 1.02  # smaller differences do not repeat from one process to the next

# Two sessions of one model differ by a percent or so, with where their memory lies. So each block has
# sessions of its own, and the confidence interval is taken over the blocks.
_BLOCKS = 5
_STUDENT_T = 2.776  # 95% with _BLOCKS - 1 degrees of freedom
_BLOCK_SECONDS = 0.3
_ROUNDS = range(4, 400)  # the fewest and the most in a block
_WARM_UP_RUNS = 2


@dataclass(frozen=True)
class Contestant:
    file: ModelFile
    feeds: Feeds


def race(contestants: Sequence[Contestant], runtime: ProviderRuntime) -> Timing:
    blocks = []
    for number in range(_BLOCKS):
        _log.info("timing with the optimizer %s (%d of %d)", "on" if runtime.optimize else "off", number + 1, _BLOCKS)
        order = -1 if number % 2 else 1
        runners: list[Runner] = []  # lets the last block's sessions go first
        runners += (Runner(runtime.open(each.file), each.feeds) for each in contestants[::order])
        blocks.append(_time_block(runners)[:, ::order])
    timing = summarize(blocks)
    before, after = (
        replace(latency, nodes=nodes_by_provider(runner.session), on_device=runner.on_device)
        for latency, runner in zip((timing.before, timing.after), runners[::order], strict=True)
    )
    return replace(timing, before=before, after=after)


def _time_block(runners: list[Runner]) -> Array:
    """Milliseconds [round, model]. The models take turns, so that a busy machine disturbs both alike."""
    for runner in runners * _WARM_UP_RUNS:
        runner.run()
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
    margin = _STUDENT_T * ratios.std(ddof=1) / math.sqrt(len(ratios))
    low, speedup, high = np.exp(ratios.mean() + np.array([-margin, 0, margin])).tolist()
    before, after = (
        Latency(float(np.median(runs)), float(np.percentile(runs, 95)), tuple(runs.round(6).tolist()))
        for runs in np.concatenate(blocks).T
    )
    verdict = "faster" if low > NOISE else "slower" if high < 1 / NOISE else "no measurable difference"
    return Timing(before, after, speedup, (low, high), verdict)  # type: ignore[arg-type]
