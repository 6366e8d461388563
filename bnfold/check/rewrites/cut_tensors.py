"""Where each rewrite can be checked: the first tensors after it that the two models still share."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from bnfold.check.runtime.branches import Place
from bnfold.check.traits import sources_of
from bnfold.graph.editing.history import Rewrite
from bnfold.graph.nodes import all_nodes


class Boundaries:
    """A record of how tensors were connected before any rewrite."""

    def __init__(self, model: ir.Model) -> None:
        self._names = {value: value.name for node in model.graph for value in node.outputs}
        self._outputs: list[Sequence[ir.Value]] = []
        self._sources: dict[ir.Value, list[ir.Value]] = {}
        self._targets: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._places: list[Place | None] = []
        places = {function.graph: Place(None, function.name) for function in model.functions.values()}
        for node in reversed(list(all_nodes(model))):  # a holder comes before the nodes in its subgraphs
            self._places.append(place := places.get(node.graph) if node.graph is not None else None)
            for attribute in node.attributes.data.values():
                if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
                    places[attribute.value] = Place(place, str(node.outputs[0].name), attribute.name)
            self._outputs.append(node.outputs)
            self._sources.update(dict.fromkeys(node.outputs, sources := sources_of(node, model)))
            for value in sources:
                self._targets[value] += node.outputs
        self._places.reverse()
        self._outputs.reverse()
        self._holders = {position: str(outputs[0].name) for position, outputs in enumerate(self._outputs) if outputs}

    def places(self, rewrite: Rewrite) -> set[Place]:
        """The subgraphs and functions that a rewrite changes, less those that it does away with altogether."""
        touched = {self._holders.get(position) for position in rewrite.touched}
        places = filter(None, (self._places[position] for position in rewrite.touched))
        return {place for place in places if not place.is_within(touched)}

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
