"""Giving each BatchNorm the moments that its input has in the final model.

Two steps alternate. A *sweep* runs as many batches as it can hold side by side, and gives each layer new statistics as
they reach it, so that the later layers see the effect. A *pass* runs all the data and measures every layer's input. The
work ends only when a pass finds that every layer has what was measured, so a wrong sweep costs time but not accuracy.

If the sweep holds all the data, one of each is enough. Otherwise the next sweep starts from what the pass measured, and
uses its batches only to estimate how much a layer's input has changed since. A layer whose predecessors are final then
gets exactly what was measured, so each round finishes at least one more depth of the model, and in practice several.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

import torch

from bnfold.errors import BadInput, CheckFailed
from bnfold.pytorch.recalibration.data import Data, seeded, size_of
from bnfold.pytorch.recalibration.model import Model
from bnfold.pytorch.recalibration.ranks import Group, Share
from bnfold.pytorch.recalibration.statistics import Moments, pool
from bnfold.pytorch.recalibration.sweep import Capacity, Sweep
from bnfold.text import listing

_TOLERANCE = 1e-5
_MOST_REPEATS = 200  # for layers that are applied to their own output

log = logging.getLogger("bnfold")


class Calibration:
    """`measured` has the moments of each layer's input in the last pass, and `samples` is the size of that pass."""

    def __init__(self, model: Model, data: Data, group: Group) -> None:
        self.measured: dict[str, Moments] = {}
        self.passes = self.samples = 0
        self._model, self._data, self._share, self._group = model, data, Share(data, group), group
        self._swept: dict[str, Moments] = {}
        with self._conditions():
            self._capacity = Capacity(model, data.kept[0], self._share.kept, group.size)

    def settle(self) -> None:
        layers = self._model.layers
        while self.passes < len(layers) + _MOST_REPEATS:
            for step in (self._sweep, self._pass):
                with self._conditions():
                    step()
            wrong = [name for name, moments in self.measured.items() if not layers[name].has(moments, _TOLERANCE)]
            if not wrong:
                return
            # While earlier layers are still changing, an overflow may go away.
            if not any(self.measured[name].is_finite for name in wrong):
                advice = "look for NaN or infinity in the data and weights"
                raise BadInput(f"the input of {wrong[0]} is not finite: {advice}")
        raise CheckFailed(f"the statistics of {listing(wrong)} do not settle: they feed themselves, or runs differ")

    def _sweep(self) -> None:
        before, self._swept = self._swept, {}
        # Successive sweeps are compared, so they need the same batches.
        reading = self._share.reading() if self._data.keeps_its_order else nullcontext(iter(self._share.kept))
        with reading as batches, closing(Sweep(self._model, batches, self._capacity, self._swept)) as sweep:
            while arrived := self._over_all_ranks(sweep.advance()):
                self._swept |= arrived
                log.info(f"recalibrating: sweep {self.passes + 1}, BatchNorm {len(self._swept)}")
                for name, moments in arrived.items():
                    self._update(name, before.get(name), moments)
        for name in self.measured.keys() - self._swept.keys():
            self._update(name, None, self.measured[name])

    def _update(self, name: str, before: Moments | None, now: Moments) -> None:
        """Give a layer the best estimate, from its input in the last sweep and in this one."""
        layer, estimate = self._model.layers[name], self.measured.get(name, now)
        if before and before.count == now.count and name in self.measured:
            estimate = estimate.following(before, now, layer.epsilon)
        # A change within the tolerance gains nothing, and would alter the rounding in all later layers.
        if estimate.is_finite and not layer.has(estimate, _TOLERANCE / 2):
            layer.assign(estimate)

    def _pass(self) -> None:
        self.passes += 1
        own: dict[str, Moments] = {}
        count = 0
        with self._share.reading() as batches:
            for batch in batches:
                log.info(f"recalibrating: pass {self.passes}, sample {count}")
                pool(own, self._model.run(batch))
                count += size_of(batch)
        self.samples = sum(self._group.gather(count))
        self.measured = self._over_all_ranks(own)

    def _over_all_ranks(self, own: dict[str, Moments]) -> dict[str, Moments]:
        return pool({}, (part for parts in self._group.gather(own) for part in parts.items()))

    @contextmanager
    def _conditions(self) -> Iterator[None]:
        """Each step has the same random numbers, no gradients and no autocast, and restores torch's modes at its end.

        A model may pause inside a `with` block. Its runs then leave the block out of order, and can leave a mode on.
        """
        with (
            seeded(self._data.seed, self._model.device),
            torch.inference_mode(torch.is_inference_mode_enabled()),
            torch.no_grad(),
            torch.autocast(self._model.device.type, enabled=False),
        ):
            yield
