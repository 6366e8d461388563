"""`bnfold bench`: the latency of two models, side by side."""

import logging
import math
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.inputs import Feeder
from bnfold.check.runtime import CPU, Feeds, Libraries, Runtime, Session, find_provider
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.commands.verify import input_differences
from bnfold.errors import BadInput, CheckFailed, owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite
from bnfold.files.load import Document, ModelFile, ModelLike, load
from bnfold.graph.analysis import Analysis
from bnfold.reports import BenchReport, Latency, Timing

_log = logging.getLogger("bnfold")

# Two sessions of one model differ by a percent or so, with where their memory lies. So each block has
# sessions of its own, and the confidence interval is taken over the blocks.
_BLOCKS = 5
_STUDENT_T = 2.776  # 95% with _BLOCKS - 1 degrees of freedom
_BLOCK_SECONDS = 0.3
_ROUNDS = range(4, 400)  # the fewest and the most in a block
_WARM_UP_RUNS = 2
_NOISE = 1.02  # smaller differences do not repeat from one process to the next


@owns_its_faults
def bench(
    original: ModelLike,
    other: ModelLike,
    *,
    threads: int = 1,
    provider: str = CPU,
    min_speedup: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> BenchReport:
    """Time two models. Raises CheckFailed if the speed-up with the optimiser on is clearly below `min_speedup`."""
    if threads < 1:
        raise BadInput(f"--threads must be 1 or more, not {threads}")
    if min_speedup is not None and not 0 < min_speedup < math.inf:
        raise BadInput(f"--min-speedup must be a number above 0, not {min_speedup}")
    if plot is not None:
        from bnfold.commands import plotting  # matplotlib is slow to import

        plotting.check_format(Path(plot))
    runtime = Runtime(tuple(custom_ops), provider=find_provider(provider), threads=threads)
    first, second = load(original), load(other)
    refuse_to_overwrite(plot, original, other, *first.file.data_files, *second.file.data_files, inputs, *custom_ops)
    if reason := next(input_differences(first.model.graph, second.model.graph), None):
        raise CheckFailed(reason)
    Analysis(second.model)  # refuses a model that is past the limits
    report = measure(first, second.file, runtime, input_shapes, inputs, seed)
    if plot is not None:
        plotting.draw(report, (first.file.name, second.file.name), Path(plot))
    timing = report.optimiser_on
    if min_speedup is not None and timing.interval[1] * _NOISE < min_speedup:
        raise CheckFailed(f"the speed-up of {timing.speedup:.2f}x is below --min-speedup {min_speedup:g}", report)
    return report


def measure(
    original: Document, other: ModelFile, runtime: Runtime, input_shapes: ShapesLike, inputs: ArraysLike, seed: int
) -> BenchReport:
    feeder = Feeder(original.model.graph, Analysis(original.model), input_shapes, inputs, seed)
    (feeds, *_), _ = feeder.first_working(runtime.open(original.file))
    on, off = (_time((original.file, other), replace(runtime, optimise=flag), feeds) for flag in (True, False))
    return BenchReport(on, off, runtime.provider, runtime.threads, {name: array.shape for name, array in feeds.items()})


def _time(files: tuple[ModelFile, ModelFile], runtime: Runtime, feeds: Feeds) -> Timing:
    blocks = []
    for number in range(_BLOCKS):
        _log.info("timing with the optimiser %s (%d of %d)", "on" if runtime.optimise else "off", number + 1, _BLOCKS)
        order = -1 if number % 2 else 1
        blocks.append(_time_block([runtime.open(file) for file in files[::order]], feeds)[:, ::order])
    return summarise(blocks)


def _time_block(sessions: list[Session], feeds: Feeds) -> Array:
    """Milliseconds [round, session]. The sessions take turns, so that a busy machine disturbs both alike."""
    for session in sessions * _WARM_UP_RUNS:
        session.run(feeds)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _BLOCK_SECONDS
    while len(rounds) < _ROUNDS.start or (len(rounds) < _ROUNDS.stop and time.perf_counter() < deadline):
        rounds.append([])
        for session in sessions:
            start = time.perf_counter()
            session.native.run(None, feeds)
            rounds[-1].append(1000 * (time.perf_counter() - start))
    return np.array(rounds)


def summarise(blocks: list[Array]) -> Timing:
    ratios = np.array([np.median(np.log(block[:, 0] / block[:, 1])) for block in blocks])
    margin = _STUDENT_T * ratios.std(ddof=1) / math.sqrt(len(ratios))
    low, speedup, high = np.exp(ratios.mean() + np.array([-margin, 0, margin])).tolist()
    before, after = (
        Latency(float(np.median(runs)), float(np.percentile(runs, 95)), tuple(runs.round(6).tolist()))
        for runs in np.concatenate(blocks).T
    )
    verdict = "faster" if low > _NOISE else "slower" if high < 1 / _NOISE else "no measurable difference"
    return Timing(before, after, speedup, (low, high), verdict)  # type: ignore[arg-type]
