"""Batches of a model's inputs."""

import zlib
from collections.abc import Generator, Iterable

from bnfold.pytorch.signature import Tensors


def size_of(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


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
