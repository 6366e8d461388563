"""Checking a model whose batch was made dynamic against its original, which runs each sample by itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.baseline import Baseline, Checking
from bnfold.check.compare.findings import verdict
from bnfold.check.inputs.feeder import Sample
from bnfold.check.outputs import compare_outputs
from bnfold.check.runtime import Feeds, Tensors
from bnfold.files.load import Document
from bnfold.graph.analysis import Analysis
from bnfold.reports import VerifyReport

_MOST_SAMPLES = 5  # of each shape


class BatchAxes(NamedTuple):
    """Of the inputs and outputs that hold samples, by name. `size` is the original's batch size."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    size: int


def check_batching(original: Document, opened: Document, axes: BatchAxes, checking: Checking) -> VerifyReport:
    reference = Baseline(original, Analysis(original.model), replace(checking, input_shapes=(), inputs=None))
    dynamic = Baseline(opened, Analysis(opened.model), checking)

    def compare(drawn: list[Sample]) -> VerifyReport:
        given: list[Feeds] = []
        got: list[Tensors] = []
        batches = _mixed_batches([sample.feeds for sample in drawn], axes)
        results = dynamic.program.subgraph(dynamic.outputs).run([batch for _, batch in batches])
        for (count, batch), result in zip(batches, results, strict=True):
            for start in range(0, count, axes.size):
                # An original with a batch of several gets as many at once, and the last few go round again.
                chosen = np.arange(start, start + axes.size) % count
                given.append(_select(batch, axes.inputs, count, chosen))
                got.append(_select(result, axes.outputs, count, chosen))
        wanted = reference.program.subgraph(reference.outputs).run(given)
        return verdict(compare_outputs(reference, given, wanted, got), given)

    return dynamic.on_samples(compare)


def _mixed_batches(drawn: list[Feeds], axes: BatchAxes) -> list[tuple[int, Feeds]]:
    """One batch for each shape, and its size, which is never the original's.

    Its samples come from different draws, with their different ranges, so that one that leaks into another shows.
    """
    by_shape: dict[object, list[Feeds]] = {}
    for feeds in drawn:
        name, axis = next(iter(axes.inputs.items()))
        count = feeds[name].shape[axis]
        for index in range(min(count, _MOST_SAMPLES)):
            sample = _select(feeds, axes.inputs, count, np.array([index]))
            by_shape.setdefault(tuple(array.shape for array in sample.values()), []).append(sample)
    batches = []
    for samples in by_shape.values():
        count = min(max(len(samples), 2), _MOST_SAMPLES)
        count += count == axes.size
        chosen = [samples[index % len(samples)] for index in range(count)]
        joined = {name: np.concatenate([each[name] for each in chosen], axis) for name, axis in axes.inputs.items()}
        batches.append((count, samples[0] | joined))
    return batches


def _select(tensors: Tensors, axes: Mapping[str, int], count: int, chosen: Array) -> Tensors:
    """Some of `count` samples. Each may take up several positions of its axis."""
    selected = dict(tensors)
    for name, axis in axes.items():
        parts = np.array_split(tensors[name], count, axis)
        selected[name] = np.concatenate([parts[index] for index in chosen], axis)
    return selected
