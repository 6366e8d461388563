"""The training set as a stream of model inputs, which can be read again and again with the same result."""

import copy
import os
import random
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from bnfold.data.batches import file_batches, inputs_among, locate
from bnfold.errors import BadInput, blaming
from bnfold.limits import GIB
from bnfold.pytorch.signature import Signature, Tensors, as_input

DEFAULT_BATCH_SIZE = 32
KEPT_BYTES = GIB
_CPU = torch.device("cpu")
_USAGE = "--recalibrate takes a .npy or .npz file, or file.py:function"

Batches = Iterable[Any] | Tensor | NDArray[Any] | Dataset[Any]
DataLike = str | os.PathLike[str] | Batches | Callable[[], Batches]


class Data:
    """`kept` holds the first batches, up to KEPT_BYTES. If they are all there is, the source is never read again."""

    def __init__(self, source: DataLike, module: nn.Module, limit: int | None, batch_size: int, seed: int) -> None:
        if batch_size < 1 or (limit is not None and limit < 1):
            raise BadInput("--samples and --batch-size must be at least 1")
        if isinstance(source, Iterator):
            raise BadInput("the data may be read several times: pass a function that returns the iterator")
        self.limit, self.seed = limit, seed
        self._name = str(source) if isinstance(source, str | os.PathLike) else "the data"
        self._signature, self._batch_size = Signature(module), batch_size
        self._source: Any = locate(source, _USAGE) if isinstance(source, str | os.PathLike) else source
        self.file = self._source if isinstance(self._source, Path) else None
        self.kept: list[Tensors] = []
        self._is_all_kept = self._keep()
        if not self.kept:
            raise BadInput(f"{self._name} has no samples")
        self.keeps_its_order = True  # as far as is known
        self._checksum: int | None = None

    def example(self) -> Tensors:
        """The first sample, as a batch of one."""
        return {name: tensor.clone() for name, tensor in first_rows(self.kept[0], 1).items()}

    def batches(self, limit: int | None) -> Generator[Tensors, None, None]:
        """One pass over the first `limit` samples. It fails at its end if they were not those of the last pass."""
        if self._is_all_kept:
            yield from limited(self.kept, limit)
            return
        total = 0
        with closing(self._read()) as batches:
            for index, batch in enumerate(limited(batches, limit)):
                total += (own := checksum(batch))
                if index < len(self.kept) and own != checksum(first_rows(self.kept[index], size_of(batch))):
                    self.keeps_its_order = False
                with seeded(self.seed + index + 1):  # so that random numbers drawn by the model cannot change the data
                    yield batch
        if self._checksum not in (None, total):
            raise BadInput(
                f"{self._name} gave other samples when it was read again, and must be the same in each pass: seed its "
                f"own generators in a function that returns it, or take under {KEPT_BYTES / GIB:g} GiB with --samples"
            )
        self._checksum = total

    def _keep(self) -> bool:
        """Fill `kept`, and return whether everything fitted."""
        room = KEPT_BYTES
        with closing(self._read()) as batches:
            for batch in limited(batches, self.limit):
                room -= bytes_of(batch)
                if room < 0 and self.kept:
                    return False
                # A copy, because a loader may fill the same buffer again, or hold a file open for each tensor.
                self.kept.append({name: tensor.to("cpu", copy=True) for name, tensor in batch.items()})
        return True

    def _read(self) -> Generator[Tensors, None, None]:
        with seeded(self.seed), blaming(f"cannot read {self._name}"):
            for batch in self._raw_batches():
                tensors = {name: as_input(values) for name, values in self._inputs_among(batch).items()}
                if size_of(tensors):
                    yield tensors

    def _inputs_among(self, batch: Any) -> dict[str, Any]:
        required = self._signature.required
        return inputs_among(batch, required, self._signature.parameters, self._signature.name([None] * len(required)))

    def _raw_batches(self) -> Iterator[Any]:
        size = self._batch_size
        source = self._source() if callable(self._source) else self._source
        if not isinstance(source, Iterator):
            self._source = source  # a loader can be slow to set up, and need not be set up again
        if isinstance(source, Mapping):
            source = TensorDataset(*map(as_input, self._inputs_among(source).values()))
        if isinstance(source, Dataset):
            source = DataLoader(source, size)
        if isinstance(source, Path):
            yield from file_batches(source, size, self._inputs_among)
        elif isinstance(source, Tensor | np.ndarray):
            yield from (source[start : start + size] for start in range(0, len(source), size))
        else:
            yield from rewinding(source) if isinstance(source, DataLoader) else source


def size_of(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def bytes_of(batch: Tensors) -> int:
    return sum(tensor.nbytes for tensor in batch.values())


def first_rows(batch: Tensors, count: int) -> Tensors:
    if count >= size_of(batch):
        return batch
    return {name: tensor[:count] if tensor.ndim else tensor for name, tensor in batch.items()}


def limited(batches: Iterable[Tensors], samples: int | None) -> Generator[Tensors, None, None]:
    """The first `samples` rows. No batch is read after the last one that is needed."""
    for batch in batches:
        yield batch if samples is None else first_rows(batch, samples)
        if samples is not None and (samples := samples - size_of(batch)) <= 0:
            return


def checksum(batch: Tensors) -> int:
    """A sum over rows, so that its total does not depend on how the data is shuffled or cut into batches."""
    tables = (tensor.cpu().reshape(*tensor.shape[:1], -1).contiguous() for tensor in batch.values() if tensor.numel())
    return sum(zlib.crc32(row) for table in tables for row in table.numpy())


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the global generators on the CPU. Afterwards put them back, and the device's too."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**64)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def rewinding(loader: DataLoader[Any]) -> Iterator[Any]:
    """One epoch that leaves the loader as it was, so that the next is the same."""
    owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None), loader.batch_sampler)
    generators = (getattr(owner, "generator", None) for owner in owners)
    states = {generator: generator.get_state() for generator in generators if isinstance(generator, torch.Generator)}
    fresh = copy.copy(loader)
    fresh._iterator = None  # persistent workers would go on from where their own generators stopped
    try:
        yield from fresh
    finally:
        for generator, state in states.items():
            generator.set_state(state)
