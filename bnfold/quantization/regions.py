"""Which tensors must agree on their steps, for one choice of int8 operations."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.algebra.graphs import components
from bnfold.algebra.statistics import Statistics
from bnfold.graph.nodes import op, readers
from bnfold.quantization.channels import Link, gated_result
from bnfold.quantization.operations import Kind, Operation
from bnfold.quantization.subject import Subject


class Regions:
    """A *region* is a set of tensors that the same channels flow through, as around an Add, a pool or a Concat.

    It ends at layers and gates, which absorb per-channel steps for free. It also ends at *borders*: tensors that a
    float node makes or needs unscaled, so that per-channel steps cost a Mul there.
    """

    def __init__(
        self, subject: Subject, chosen: Sequence[Operation], statistics: Mapping[ir.Value, Statistics]
    ) -> None:
        self._channels = subject.channels
        self._tensors = [value for value in subject.tensors() if value in subject.channels]
        self._numbers = {value: number for number, value in enumerate(self._tensors)}
        self._absorbing = {node for each in chosen for node in each.nodes}.union(subject.channels.layers)
        self._absorbing.update(each.node for each in subject.operations if each.kind is Kind.GATE)

        self.carriers = self._carriers()
        self.borders = self._borders(self.carriers)
        links = [link for each in chosen for link in self._links_of(each)]
        links += (link for node in self.carriers for link in self._channels.links[node])
        self.all = self._partition((link.source, link.target) for link in links)
        self.groups = self._groups(links)
        self.grids = self._grids([each for each in chosen if each.kind is Kind.MOVE], statistics)

    def _links_of(self, operation: Operation) -> list[Link]:
        if operation.layer or operation.kind is Kind.GATE:
            return []
        links = self._channels.links[operation.node]
        return [link._replace(target=operation.outputs[0]) for link in links] if operation.ceiling else links

    def _carriers(self) -> set[ir.Node]:
        """The float nodes that can stay as they are on scaled tensors, such as a Relu between two layers.

        A run of such nodes counts only if it touches no border, where the scale would have to be undone anyway.
        """
        links = {
            node: links
            for node, links in self._channels.links.items()
            if node not in self._absorbing and op(node) != "Split" and not gated_result(node)
        }
        borders = self._borders(set(links))
        runs = self._partition((link.source, link.target) for each in links.values() for link in each)
        closed = {value for run in runs if borders.isdisjoint(run) for value in run}
        return {node for node, each in links.items() if each[0].source in closed}

    def _borders(self, carriers: set[ir.Node]) -> set[ir.Value]:
        carried = {(node, link.source) for node in carriers for link in self._channels.links[node]}
        scaling = self._absorbing | carriers | self._channels.norms  # the nodes that can give a scaled result
        return {
            value
            for value in self._tensors
            if value.is_graph_output()
            or value.producer() not in scaling
            or any(node not in self._absorbing and (node, value) not in carried for node in readers(value))
        }

    def _groups(self, links: Sequence[Link]) -> dict[ir.Value, Array]:
        """A number for each channel of each tensor, which is the same where they flow into each other."""
        counts = [self._channels.count(value) for value in self._tensors]
        starts = dict(zip(self._tensors, accumulate(counts, initial=0), strict=False))
        left = np.concatenate([[0], *(starts[link.source] + link.taken for link in links)])
        right = np.concatenate([[0], *(starts[link.target] + link.given for link in links)])
        roots = components(sum(counts), left, right)
        return dict(zip(self._tensors, np.split(roots, np.cumsum(counts)[:-1]), strict=True))

    def _grids(self, moves: Sequence[Operation], statistics: Mapping[ir.Value, Statistics]) -> dict[ir.Value, int]:
        """A number for each tensor, which is the same for those that share a scale and a zero point.

        An operation that only moves integers shares them between its inputs and outputs. But a Relu's result needs a
        zero point of 0, so it shares with no tensor that has negative values.
        """
        signed = {value for value, each in statistics.items() if each.is_signed}
        pairs: list[tuple[ir.Value, ir.Value]] = []
        for move in moves:
            is_signed = not signed.isdisjoint(move.inputs)
            if is_signed:  # even if, as after a MaxPool, the samples show no negative value
                signed.update(move.outputs)
            sources = [source for source in move.inputs if (source in signed) == is_signed]
            pairs += ((source, target) for source in sources for target in move.outputs)
        return {value: number for number, shared in enumerate(self._partition(pairs)) for value in shared}

    def _partition(self, pairs: Iterable[tuple[ir.Value, ir.Value]]) -> list[list[ir.Value]]:
        """All the tensors, in the sets that these pairs connect."""
        edges = np.array([[self._numbers[value] for value in pair] for pair in pairs], np.intp).reshape(-1, 2)
        sets = defaultdict(list)
        for value, root in zip(self._tensors, components(len(self._tensors), *edges.T).tolist(), strict=True):
            sets[root].append(value)
        return list(sets.values())
