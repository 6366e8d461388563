"""Running the float model on the samples, for the statistics of each channel of each tensor."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from bnfold.algebra.statistics import Statistics, Tally
from bnfold.check.runtime import Feeds
from bnfold.quantization.subject import Copy, Subject

_REDUCTIONS = ("ReduceSum", "ReduceSumSquare", "ReduceMax", "ReduceMin")
_AXES_AS_INPUT = 18  # from this opset on, reductions take their axes as an input; ReduceSum does from 13


def calibrate(subject: Subject, tensors: Sequence[ir.Value], samples: Iterable[Feeds]) -> dict[ir.Value, Statistics]:
    """onnxruntime reduces each tensor as it is made, so that only a few numbers for each channel come back.

    Tensors that are empty or not finite are left out.
    """
    counts = np.array([subject.channels.count(value) for value in tensors])
    copy = Copy(subject)
    columns = zip(*(_summaries(subject, copy, value) for value in tensors), strict=True)
    outputs = [copy.add(None, "Concat", *column, axis=0) for column in columns]
    session = copy.open(outputs)
    tally = Tally(int(counts.sum()))
    for feeds in samples:
        sizes, *reduced = session.run(feeds).values()
        with np.errstate(invalid="ignore"):
            tally.add((sizes // counts).repeat(counts), *reduced)
    bounds = pairwise(accumulate(counts, initial=0))
    found = {value: tally.statistics(slice(*ends)) for value, ends in zip(tensors, bounds, strict=True)}
    return {value: statistics for value, statistics in found.items() if statistics}


def _summaries(subject: Subject, copy: Copy, value: ir.Value) -> list[ir.Value]:
    """The tensor's size, its count of positive values, and each of the reductions over all axes but the channels'."""
    rank, tensor = len(subject.view.analysis.shape(value) or ()), copy.values[value]
    axes = [axis for axis in range(rank) if axis - rank != subject.channels.axis(value)]
    summaries = [copy.add(None, "Unsqueeze", copy.add(None, "Size", tensor), np.array([0]))]
    # So steep a HardSigmoid is 1 for positive values and 0 for the rest, in one pass where Greater and Cast take two.
    is_positive = copy.add(None, "HardSigmoid", tensor, alpha=1e30, beta=0.0)
    for kind, source in [("ReduceSum", is_positive), *((kind, tensor) for kind in _REDUCTIONS)]:
        if kind == "ReduceSum" or subject.view.analysis.opset >= _AXES_AS_INPUT:
            summaries.append(copy.add(None, kind, source, np.array(axes), keepdims=0))
        else:
            summaries.append(copy.add(None, kind, source, axes=axes, keepdims=0))
    return summaries
