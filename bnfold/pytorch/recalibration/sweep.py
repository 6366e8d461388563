"""Running many batches side by side, one BatchNorm at a time.

Every batch pauses in front of a BatchNorm until all have arrived, so the layer can get its statistics before any batch
goes through it. The whole sweep therefore computes one forward pass for each batch. Its price is that the activations
of all batches are alive at once: in memory up to a budget, and on disk beyond that.
"""

import os
import shutil
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from tempfile import gettempdir

from bnfold.errors import BadInput
from bnfold.limits import GIB
from bnfold.pytorch.recalibration.activations import Activations
from bnfold.pytorch.recalibration.data import bytes_of
from bnfold.pytorch.recalibration.model import Model
from bnfold.pytorch.recalibration.statistics import Moments, pool
from bnfold.pytorch.signature import Tensors

MEMORY_BYTES = 2 * GIB
DISK_BYTES = 64 * GIB
_MOST_BATCHES = 4096  # each has a stack and a replica of the model's attributes
_MOST_STORAGES = 30_000  # each may be a mapped file, of which Linux allows a process 65,530


class Capacity:
    """How many batches a sweep can hold, estimated by running `batch`. The `processes` may share one disk."""

    def __init__(self, model: Model, batch: Tensors, kept: list[Tensors], processes: int) -> None:
        activations, peak_bytes, peak_storages = Activations(model.weights), 1, 1
        for _ in model.run(batch, activations=activations):
            peak_bytes = max(peak_bytes, activations.bytes_in_memory)
            peak_storages = max(peak_storages, len(activations.storages))
        # An accelerator repeats a pass in less time than a disk needs. Windows cannot delete a mapped file.
        self.can_spill = model.device.type == "cpu" and os.name == "posix"
        disk = min(DISK_BYTES, shutil.disk_usage(gettempdir()).free // 2) // processes if self.can_spill else 0
        self._input_bytes = (MEMORY_BYTES + disk) * bytes_of(batch) // peak_bytes
        self._batches = min(_MOST_BATCHES, max(1, _MOST_STORAGES // peak_storages))
        # Where only some of the kept batches fit, they are spread evenly, since data is often sorted by class.
        self._share = min(1, self._input_bytes / max(1, sum(map(bytes_of, kept))), self._batches / max(1, len(kept)))

    def take(self, batches: Iterable[Tensors]) -> Iterator[Tensors]:
        """The batches that fit, and at least the first."""
        room, count = self._input_bytes, 0
        for index, batch in enumerate(batches):
            if count and (count == self._batches or bytes_of(batch) > room):
                return
            if count <= index * self._share:
                room, count = room - bytes_of(batch), count + 1
                yield batch


class _PausedBatch:
    def __init__(self, model: Model, batch: Tensors, skipped: Container[str]) -> None:
        self.activations = Activations(model.weights)
        self.run = model.run(batch, skipped, self.activations)
        self.bytes_in_memory = 0


class Sweep:
    """The batches run through the layers in `finished` without a pause. The caller adds to it as it goes."""

    def __init__(self, model: Model, batches: Iterable[Tensors], capacity: Capacity, finished: Container[str]) -> None:
        self._unstarted = (_PausedBatch(model, batch, finished) for batch in capacity.take(batches))
        self._started: list[_PausedBatch] = []
        self._can_spill, self._bytes_in_memory = capacity.can_spill, 0

    def advance(self) -> dict[str, Moments]:
        """Run each batch to its next BatchNorm. Returns those layers' inputs, or nothing once all have finished."""
        arrived: dict[str, Moments] = {}
        for batch in self._started:
            self._advance(batch, arrived)
        for batch in self._unstarted:
            self._started.append(batch)
            self._advance(batch, arrived)
        return arrived

    def close(self) -> None:
        for batch in self._started:
            batch.run.close()

    def _advance(self, batch: _PausedBatch, arrived: dict[str, Moments]) -> None:
        self._bytes_in_memory -= batch.bytes_in_memory
        try:
            pool(arrived, islice(batch.run, 1))
            if self._can_spill and self._bytes_in_memory + batch.activations.bytes_in_memory > MEMORY_BYTES:
                batch.activations.spill()
        except (BadInput, OSError):
            # The device or the disk is full, so the sweep goes on without this batch. Bad data fails again in the pass.
            batch.run.close()
        batch.bytes_in_memory = batch.activations.bytes_in_memory
        self._bytes_in_memory += batch.bytes_in_memory
