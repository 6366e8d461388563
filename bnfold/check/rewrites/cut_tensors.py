"""Where each rewrite is checked: its cut tensors, the first tensors after it that both models still have."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from bnfold.check.coverage import Place
from bnfold.check.properties import sources_of
from bnfold.graph.editing.history import Rewrite
from bnfold.graph.nodes import all_nodes


class CutTensors:
    """A record of how tensors were connected before any rewrite."""

    def __init__(self, model: ir.Model) -> None:
        self._names = {value: value.name for node in model.graph for value in node.outputs}
        self._outputs: list[Sequence[ir.Value]] = []
        self._sources: dict[ir.Value, list[ir.Value]] = {}
        self._targets: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._places: list[Place | None] = []
        places = {function.graph: Place(None, function.name) for function in model.functions.values()}
        for node in reversed(list(all_nodes(model))):  # so that an If or a Loop comes before the nodes inside it
            place = places.get(node.graph) if node.graph is not None else None
            self._places.append(place)
            for attribute in node.attributes.data.values():
                if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
                    places[attribute.value] = Place(place, str(node.outputs[0].name), attribute.name)
            self._outputs.append(node.outputs)
            sources = sources_of(node, model)
            self._sources.update(dict.fromkeys(node.outputs, sources))
            for value in sources:
                self._targets[value] += node.outputs
        self._places.reverse()
        self._outputs.reverse()
        self._holders = {position: str(outputs[0].name) for position, outputs in enumerate(self._outputs) if outputs}

    def places(self, rewrite: Rewrite) -> set[Place]:
        """The subgraphs and functions that a rewrite changes, except those that it removes altogether."""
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
        for barrier in (set(shared) - {name}, ()):  # back to the last shared tensors, or else to the inputs
            reached = self._search(starts, self._sources, barrier)
            inside = [value for value in reached if self._names.get(value) not in barrier]
            found = {rewrite.id: rewrite for value in inside for rewrite in by_value[value]}
            if found:
                return list(found.values())
        return []

    def _touched(self, rewrite: Rewrite) -> Iterator[ir.Value]:
        return (value for position in rewrite.touched for value in self._outputs[position])

    def _search(
        self, starts: list[ir.Value], edges: dict[ir.Value, list[ir.Value]], barrier: Collection[str | None]
    ) -> Iterator[ir.Value]:
        """Breadth first, up to and including the tensors named in `barrier`."""
        waiting, seen = deque(dict.fromkeys(starts)), set(starts)
        while waiting:
            value = waiting.popleft()
            yield value
            if self._names.get(value) not in barrier:
                following = [each for each in edges.get(value, ()) if each not in seen]
                waiting += following
                seen.update(following)
