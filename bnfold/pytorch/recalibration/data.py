"""The training set as a stream of model inputs, which can be read again and again with the same result."""

import os
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from bnfold.errors import BadInput
from bnfold.pytorch.recalibration.arrays import open_arrays
from bnfold.pytorch.signature import Signature, Tensors, as_input
from bnfold.pytorch.user_code import blaming, find

DEFAULT_BATCH_SIZE = 32

Batches = Iterable[Any] | Tensor | NDArray[Any] | Dataset[Any]
DataLike = str | os.PathLike[str] | Batches | Callable[[], Batches]


class Data:
    def __init__(self, source: DataLike, module: nn.Module, limit: int | None, batch_size: int, seed: int) -> None:
        if batch_size < 1 or (limit is not None and limit < 1):
            raise BadInput("--samples and --batch-size must be at least 1")
        if isinstance(source, Iterator):
            raise BadInput("the data is read once for each depth of layer: pass a function that returns the iterator")
        self.limit = limit
        self.file: Path | None = None
        self._name = str(source) if isinstance(source, str | os.PathLike) else "the data"
        self._signature, self._batch_size, self._seed = Signature(module), batch_size, seed
        self._source: Any = source
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            if not path.exists() and ":" in path.name:
                self._source = find(str(source)).target
            elif not path.is_file():
                raise BadInput(f"{source} is no file: --recalibrate takes a .npy or .npz file, or file.py:function")
            else:
                self.file = path

    def example(self) -> Tensors:
        """The first sample, as a batch of one."""
        with closing(self.batches()) as batches:
            for batch in batches:
                return {name: tensor[:1] for name, tensor in batch.items()}
        raise BadInput(f"{self._name} has no samples")

    def batches(self) -> Generator[Tensors, None, None]:
        with _seeded(self._seed), blaming(f"cannot read {self._name}"):
            for batch in self._raw_batches():
                inputs = self._inputs_among(batch)
                tensors = {name: as_input(values) for name, values in inputs.items()}
                if size_of(tensors):
                    yield tensors

    def _raw_batches(self) -> Iterator[Any]:
        size = self._batch_size
        if self.file:
            with open_arrays(self.file) as stored:
                arrays = self._inputs_among(stored)
                for rows in zip(*(array.rows(size) for array in arrays.values()), strict=True):
                    yield dict(zip(arrays, rows, strict=True))
            return
        source = self._source() if callable(self._source) else self._source
        if not isinstance(source, Iterator):
            self._source = source  # a loader can be slow to set up, and need not be set up again
        if isinstance(source, Mapping):
            source = TensorDataset(*map(as_input, self._inputs_among(source).values()))
        if isinstance(source, Tensor | np.ndarray):
            yield from (source[start : start + size] for start in range(0, len(source), size))
        else:
            yield from DataLoader(source, size) if isinstance(source, Dataset) else source

    def _inputs_among(self, batch: Any) -> dict[str, Any]:
        """The model's inputs by name, without the labels and whatever else comes with them."""
        required = self._signature.required
        names = self._signature.name([None] * len(required))
        if not isinstance(batch, Mapping):
            items = batch if isinstance(batch, list | tuple) else [batch]
            if len(items) < len(names):
                raise ValueError(f"the model takes {len(names)} inputs, and a batch has {len(items)}")
            return dict(zip(names, items, strict=False))
        if batch.keys() >= set(required):
            return {name: batch[name] for name in batch if name in (*required, *self._signature.parameters)}
        if batch.keys() >= set(names):
            return {name: batch[name] for name in names}
        if "arr_0" in batch:  # np.savez was given no names
            return self._inputs_among(list(batch.values()))
        features = [values for values in batch.values() if len(batch) == 1 or getattr(values, "ndim", 0) > 1]
        if len(features) != 1 or len(names) != 1:
            raise ValueError(f"it has {', '.join(batch)}: name the model's input(s) {', '.join(required)}")
        return {names[0]: features[0]}


def size_of(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Shuffling and augmentation come out the same in every pass and on every rank."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**64)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
