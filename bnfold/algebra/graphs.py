"""Two algorithms on graphs whose vertices are numbers: connected components, and the minimum cut."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from bnfold.algebra.affine import Array

_SOURCE, _SINK = "source", "sink"


def components(count: int, left: ArrayLike, right: ArrayLike) -> Array:
    """For each of `count` vertices, the lowest one that the edges from `left[i]` to `right[i]` connect it to."""
    roots, left, right = np.arange(count), np.asarray(left, np.intp), np.asarray(right, np.intp)
    while (roots[left] != roots[right]).any():
        ends = np.sort([roots[left], roots[right]], axis=0)
        np.minimum.at(roots, ends[1], ends[0])
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots


class Choice:
    """Which items to choose, so that the sum of the costs is least. The answer is exact: it is a minimum cut.

    The chosen items end up on the sink's side, and each cost is an edge that the cut then has to cross.
    """

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))

    def if_any(self, items: Iterable[Hashable], cost: float) -> None:
        """A cost that is paid once, if any of the items is chosen."""
        self._add(_SOURCE, self._any_chosen(items), cost)

    def unless_all(self, items: Iterable[Hashable], cost: float) -> None:
        """A cost that is paid once, if any of the items is left."""
        self._add(self._any_left(items), _SINK, cost)

    def if_mixed(self, chosen: Iterable[Hashable], left: Iterable[Hashable], cost: float) -> None:
        """A cost that is paid once, if one of the first items is chosen while one of the others is left."""
        self._add(self._any_left(left), self._any_chosen(chosen), cost)

    def best(self) -> set[Hashable]:
        """Where it makes no difference, an item is left. Dinic's algorithm finds the flow that saturates the cut."""
        while _SOURCE in (distances := self._distances_to_sink()):
            exits = {vertex: list(self._room[vertex]) for vertex in distances}
            while self._augment(distances, exits):
                pass
        return set(distances)

    def _any_chosen(self, items: Iterable[Hashable]) -> Hashable:
        vertex = object()
        for item in items:
            self._add(vertex, item, math.inf)
        return vertex

    def _any_left(self, items: Iterable[Hashable]) -> Hashable:
        vertex = object()
        for item in items:
            self._add(item, vertex, math.inf)
        return vertex

    def _add(self, start: Hashable, end: Hashable, room: float) -> None:
        self._room[start][end] += room
        self._room[end][start] += 0

    def _distances_to_sink(self) -> dict[Hashable, int]:
        distances: dict[Hashable, int] = {_SINK: 0}
        waiting = deque(distances)
        while waiting:
            vertex = waiting.popleft()
            for before in self._room[vertex]:
                if before not in distances and self._room[before][vertex] > 0:
                    distances[before] = distances[vertex] + 1
                    waiting.append(before)
        return distances

    def _augment(self, distances: dict[Hashable, int], exits: dict[Hashable, list[Hashable]]) -> bool:
        """Fill one shortest path from the source to the sink, and drop the exits that turn out to lead nowhere."""
        path: list[Hashable] = [_SOURCE]
        while path and (vertex := path[-1]) != _SINK:
            if not exits[vertex]:
                del distances[path.pop()]
            elif distances.get(end := exits[vertex][-1]) == distances[vertex] - 1 and self._room[vertex][end] > 0:
                path.append(end)
            else:
                exits[vertex].pop()
        edges = list(pairwise(path))
        flow = min((self._room[start][end] for start, end in edges), default=0.0)
        for start, end in edges:
            self._room[start][end] -= flow
            self._room[end][start] += flow
        return bool(path)
