"""Which BatchNorms each BatchNorm's input depends on, found by following tensors through a run of the model."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from bnfold.pytorch.signature import Tensors
from bnfold.pytorch.watching import BatchNormWatch, ValueWatch, tensors_in

Names = frozenset[str]


class Survey:
    """What has been seen so far. `names` gives each BatchNorm's name by the id of its running mean."""

    def __init__(self, run: Callable[[Tensors], object], names: dict[int, str]) -> None:
        self._run, self._names = run, names
        self._shapes_seen: set[tuple[torch.Size, ...]] = set()
        self._follows_values = False
        self.upstream: dict[str, Names] = {}
        self.most_calls: Counter[str] = Counter()

    def cover(self, batch: Tensors) -> None:
        """Run the model on the batch, unless it is bound to go the way that it went before."""
        shapes = tuple(tensor.shape for tensor in batch.values())
        if shapes in self._shapes_seen and not self._follows_values:
            return
        self._shapes_seen.add(shapes)
        values, calls = ValueWatch(), Counter[str]()
        lineage = _Lineage()

        def observe(tensor: Tensor, running_mean: Tensor | None) -> None:
            if running_mean is not None and (name := self._names.get(id(running_mean))):
                # What has passed through Python cannot be followed, and may come from any layer before.
                sources = frozenset(calls) if values.saw_read else lineage.sources(tensor)
                self.add({name: sources})
                lineage.mark(running_mean, frozenset([name]))
                calls[name] += 1

        with lineage, values, BatchNormWatch(observe):
            self._run(batch)
        self._follows_values |= values.saw_read
        self.most_calls |= calls

    def add(self, upstream: dict[str, Names]) -> None:
        for name, sources in upstream.items():
            self.upstream[name] = self.upstream.get(name, frozenset()) | sources


class _Lineage(TorchDispatchMode):
    """Hands marks on from the inputs of each operator to its outputs. They stick to storage, which views share."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._marks: defaultdict[StorageWeakRef, Names] = defaultdict(frozenset)

    def sources(self, *values: object) -> Names:
        return frozenset().union(*(self._marks[key] for key in _storages(values)))

    def mark(self, values: object, names: Names) -> None:
        for key in _storages(values):
            self._marks[key] |= names

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.mark(result, self.sources(args, kwargs))
        return result


def _storages(values: object) -> list[StorageWeakRef]:
    tensors = [tensor for tensor in tensors_in(values) if tensor.layout == torch.strided]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]  # type: ignore[no-untyped-call]
