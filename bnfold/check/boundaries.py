"""Where each rewrite can be checked: the first tensors after it that the two models still share."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from bnfold.graph.history import Rewrite
from bnfold.graph.nodes import all_nodes, subgraphs


class Boundaries:
    """A record of how tensors were connected before any rewrite."""

    def __init__(self, model: ir.Model) -> None:
        self._names = {value: value.name for node in model.graph for value in node.outputs}
        self._outputs: list[Sequence[ir.Value]] = []
        self._sources: dict[ir.Value, list[ir.Value]] = {}
        self._targets: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node in all_nodes(model):
            function = model.functions.get(node.op_identifier())
            bodies = subgraphs(node) + ([] if function is None else [function.graph])
            sources = [value for value in (*node.inputs, *(v for body in bodies for v in body.outputs)) if value]
            self._outputs.append(node.outputs)
            self._sources.update(dict.fromkeys(node.outputs, sources))
            for value in sources:
                self._targets[value] += node.outputs

    def of(self, rewrites: Iterable[Rewrite], shared: Collection[str | None]) -> list[str]:
        starts = [value for rewrite in rewrites for value in self._touched(rewrite)]
        reached = self._search(starts, self._targets, shared)
        return [name for value in reached if (name := self._names.get(value)) and name in shared]

    def suspects(self, name: str, rewrites: Sequence[Rewrite], shared: Collection[str | None]) -> list[Rewrite]:
        """The rewrites that a tensor depends on most directly, the likeliest cause of a fault first."""
        by_value = defaultdict(list)
        for rewrite in reversed(rewrites):
            for value in self._touched(rewrite):
                by_value[value].append(rewrite)
        starts = [value for value, known in self._names.items() if known == name]
        for barrier in (set(shared) - {name}, ()):
            if found := [
                r
                for value in self._search(starts, self._sources, barrier)
                if self._names.get(value) not in barrier
                for r in by_value[value]
            ]:
                return list({rewrite.id: rewrite for rewrite in found}.values())
        return []

    def _touched(self, rewrite: Rewrite) -> Iterator[ir.Value]:
        return (value for position in rewrite.touched for value in self._outputs[position])

    def _search(
        self, starts: list[ir.Value], edges: dict[ir.Value, list[ir.Value]], barrier: Collection[str | None]
    ) -> Iterator[ir.Value]:
        """Breadth first, up to and including the tensors named in `barrier`."""
        waiting, seen = deque(dict.fromkeys(starts)), set(starts)
        while waiting:
            yield (value := waiting.popleft())
            if self._names.get(value) not in barrier:
                waiting += (following := [v for v in edges.get(value, ()) if v not in seen])
                seen.update(following)
