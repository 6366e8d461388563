"""Making shuffling, augmentation and noise come out the same in every pass and on every rank."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

_CPU = torch.device("cpu")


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
