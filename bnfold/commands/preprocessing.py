"""`--input-mean`, `--input-std` and `--reverse-channels`: plain nodes in front of the model, for folding to remove."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from bnfold.algebra.affine import Array
from bnfold.errors import BadInput
from bnfold.files.load import Document, reopen
from bnfold.graph.preparing.preprocessing import Preprocessing
from bnfold.rewrite.options import Options, PerChannel


@dataclass(frozen=True)
class Preprocessed:
    """A `document` that takes raw input. It is the original as far as folding and checking go."""

    document: Document
    steps: Preprocessing | None = None

    def raw(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs that the preprocessing turns into `feeds`."""
        return {**feeds, self.steps.input: self.steps.undo(feeds[self.steps.input])} if self.steps else {**feeds}


def preprocessed(document: Document, options: Options) -> Preprocessed:
    """The document with the preprocessing that `options` ask for, if any."""
    mean, std, reverse = options.input_mean, options.input_std, options.reverse_channels
    if mean is None and std is None and not reverse:
        return Preprocessed(document)
    means, stds = per_channel("--input-mean", mean, default=0), per_channel("--input-std", std, default=1)
    if stds.min() <= 0:
        raise BadInput(f"--input-std divides the input, so it must be positive, not {stds.min():g}")
    if 1 < means.size != stds.size > 1:
        raise BadInput(f"--input-mean has {means.size} values, but --input-std has {stds.size}")
    steps = Preprocessing.of(document.model, means, stds, reverse)
    if not (nodes := steps.nodes(document.model)):
        return Preprocessed(document)
    proto = document.file.proto()
    _redirect(proto.graph, steps.input, nodes[-1].output[0])
    for index, node in enumerate(nodes):
        proto.graph.node.insert(index, node)
    return Preprocessed(reopen(replace(document.file, source=proto.SerializeToString())), steps)


def _redirect(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Make nodes read another tensor, except in subgraphs that have their own tensor of the old name."""
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                if old not in {value.name for value in body.input} | {tensor.name for tensor in body.initializer}:
                    _redirect(body, old, new)
        if old in node.output:
            return


def per_channel(flag: str, given: PerChannel, default: float) -> Array:
    items = re.findall(r"[^\s,;()\[\]]+", given) if isinstance(given, str) else default if given is None else given
    try:
        numbers = np.ravel(np.asarray(items, np.float64))
    except (TypeError, ValueError):
        numbers = np.array([])
    if not numbers.size or not np.isfinite(numbers).all():
        raise BadInput(f"{flag} takes one number, or one for each channel as in 123.7,116.3,103.5, not {given!r}")
    return numbers
