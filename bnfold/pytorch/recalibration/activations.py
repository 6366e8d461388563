"""The tensors that a paused forward pass holds, and moving them from memory to disk."""

import ctypes
from collections import defaultdict
from collections.abc import Container
from tempfile import NamedTemporaryFile
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from bnfold.pytorch.signature import tensors_in


class Activations:
    """The tensors of one forward pass, without those that are only views of the model's `weights`."""

    def __init__(self, weights: Container[UntypedStorage]) -> None:
        self._weights = weights
        self._tensors = WeakValueDictionary[int, Tensor]()
        self._on_disk = WeakSet[UntypedStorage]()

    def track(self, operands: object, result: object) -> None:
        """Take note of a call to one of torch's functions."""
        for tensor in _dense(operands) if self._on_disk else ():
            self._on_disk.discard(tensor.untyped_storage())  # reading it has brought its pages into memory
        for tensor in _dense(result):
            self._tensors[id(tensor)] = tensor

    @property
    def storages(self) -> dict[UntypedStorage, list[Tensor]]:
        """Each storage that is alive, with the tensors that point into it."""
        storages = defaultdict[UntypedStorage, list[Tensor]](list)
        for tensor in self._tensors.values():
            if (storage := tensor.untyped_storage()) not in self._weights:
                storages[storage] += [tensor] if tensor._base is None else [tensor, tensor._base]
        return storages

    @property
    def bytes_in_memory(self) -> int:
        return sum(storage.nbytes() for storage in self.storages if storage not in self._on_disk)

    def spill(self) -> None:
        """Point each tensor into a memory-mapped file. It stays valid, and is read back when the model needs it."""
        for storage, tensors in self.storages.items():
            if storage.nbytes() and storage not in self._on_disk:
                self._on_disk.add(mapped := _mapped_copy(storage))
                for tensor in tensors:
                    tensor.set_(mapped, tensor.storage_offset(), tensor.shape, tensor.stride())
        _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc does not return freed memory that lies between small objects, so without this a spill would save none."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _dense(nested: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(nested) if tensor.layout == torch.strided]


def _mapped_copy(storage: UntypedStorage) -> UntypedStorage:
    """The file is deleted at once, so its space is freed when the mapping goes, even if the process is killed."""
    with NamedTemporaryFile(prefix="bnfold-") as file:
        file.write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=storage.nbytes(), dtype=torch.uint8).untyped_storage()
