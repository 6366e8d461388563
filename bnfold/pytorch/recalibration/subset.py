"""Joining batches into one whose activations fit in memory, so that a single run can settle layer after layer."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bnfold.limits import GIB
from bnfold.pytorch.recalibration.data import first_rows, size_of
from bnfold.pytorch.recalibration.model import Model
from bnfold.pytorch.signature import Tensors, tensors_in

ACTIVATION_BYTES = 2 * GIB
_MOST_ROWS = 2**14  # a model that compares each row with every other needs memory by their square


def largest_subset(model: Model, batches: list[Tensors]) -> Tensors:
    """As many batches as fit, evenly spread among those of the commonest shape. At least one."""
    by_shape: defaultdict[object, list[Tensors]] = defaultdict(list)
    for batch in batches:
        by_shape[frozenset((name, tensor.shape[1:]) for name, tensor in batch.items())].append(batch)
    alike = max(by_shape.values(), key=lambda group: sum(map(size_of, group)))
    if any(tensor.shape[:1] != (size_of(batch),) for batch in alike for tensor in batch.values()):
        return alike[0]  # an input that has no row for each sample cannot be joined
    probe = first_rows(alike[0], 2)  # not one, which a model's squeeze() would take for no batch
    with _PeakMemory() as memory:
        model.run(probe, lambda layer, values: None)
    rows = min(ACTIVATION_BYTES * size_of(probe) // memory.peak, _MOST_ROWS)
    count = len(alike) if sum(map(size_of, alike)) <= rows else max(1, rows // max(map(size_of, alike)))
    chosen = [alike[index * len(alike) // count] for index in range(count)]
    return {name: torch.cat([batch[name] for batch in chosen]) for name in chosen[0]}


class _PeakMemory(TorchFunctionMode):
    """The most bytes that are alive at once in what torch's functions return."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 1
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._alive |= _storages(result) - _storages((args, kwargs))  # a view, of a weight say, takes no memory
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result


def _storages(values: object) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors_in(values) if tensor.layout == torch.strided}
