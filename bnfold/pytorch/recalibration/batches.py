"""Batches of a model's inputs, and finding them in what a loader yields."""

import zlib
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from bnfold.pytorch.signature import Signature, Tensors


def inputs_among(batch: Any, signature: Signature) -> dict[str, Any]:
    """The model's inputs by name, without the labels and whatever else comes with them."""
    required = signature.required
    names = signature.name([None] * len(required))
    if not isinstance(batch, Mapping):
        items = batch if isinstance(batch, list | tuple) else [batch]
        if len(items) < len(names):
            raise ValueError(f"the model takes {len(names)} inputs, and a batch has {len(items)}")
        return dict(zip(names, items, strict=False))
    if batch.keys() >= set(required):
        return {name: batch[name] for name in batch if name in (*required, *signature.parameters)}
    if batch.keys() >= set(names):
        return {name: batch[name] for name in names}
    if "arr_0" in batch:  # np.savez was given no names
        return inputs_among(list(batch.values()), signature)
    features = [values for values in batch.values() if len(batch) == 1 or getattr(values, "ndim", 0) > 1]
    if len(features) != 1 or len(names) != 1:
        raise ValueError(f"it has {', '.join(batch)}: name the model's input(s) {', '.join(required)}")
    return {names[0]: features[0]}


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
