"""Sharing a pass over the data among the processes that torchrun started. One process is a group of one."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import distributed

from bnfold.errors import blaming
from bnfold.pytorch.recalibration.data import Data, checksum, limited, size_of
from bnfold.pytorch.signature import Tensors

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the same order on all of them."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with blaming("lost touch with the other processes"):
                distributed.all_gather_object(values, value)
        return values

    def device(self, name: str) -> torch.device:
        """The named device. For an accelerator without an index, each process on a machine takes its own."""
        device = torch.device(name)
        if self.size > 1 and device.type != "cpu" and device.index is None:
            count = torch.get_device_module(device).device_count() or 1  # a process may see only one
            return torch.device(device.type, int(os.environ.get("LOCAL_RANK", self.rank)) % count)
        return device


@contextmanager
def joined() -> Iterator[Group]:
    """The caller's process group, or else the one that torchrun describes in the environment."""
    is_ours = distributed.is_available() and distributed.is_torchelastic_launched() and not distributed.is_initialized()
    if is_ours:
        with blaming("cannot reach the other processes"):
            distributed.init_process_group("gloo")  # the moments are small, and gloo works beside any device
    try:
        is_running = distributed.is_available() and distributed.is_initialized()
        yield Group(distributed.get_rank(), distributed.get_world_size()) if is_running else Group()
    finally:
        if is_ours:
            distributed.destroy_process_group()


class Share:
    """This rank's part of the data. Ranks that read the same stream take turns; otherwise each has a shard already."""

    def __init__(self, data: Data, group: Group) -> None:
        self._data, self._limit, self._turn, self._turns = data, data.limit, group.rank, group.size
        if group.size > 1 and len(set(group.gather(tuple(map(checksum, data.kept))))) > 1:
            self._turn, self._turns = 0, 1
            self._limit = data.limit and len(range(group.rank, data.limit, group.size))

    @property
    def kept(self) -> list[Tensors]:
        """This rank's batches among those that are in memory."""
        return list(limited(self._data.kept, self._limit))[self._turn :: self._turns]

    @contextmanager
    def reading(self) -> Iterator[Iterator[Tensors]]:
        with closing(self._data.batches(self._limit)) as batches:
            yield filter(size_of, islice(batches, self._turn, None, self._turns))
