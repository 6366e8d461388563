"""Giving each BatchNorm the moments that its input has in the final model.

Two steps alternate. A *sweep* runs a subset of the data as one batch, and gives each layer new statistics as the run
reaches it, so that the layers after it see their effect. A *pass* runs all the data, as it comes, and measures every
layer's input. It ends the work if every layer has what was measured, so the result never rests on a sweep.

Where the subset is all the data, one of each is enough. Otherwise the next sweep starts from what the pass measured,
and takes from the subset only how much a layer's input has changed since. A layer with nothing left to change before
it then gets exactly what was measured, so each round settles at least one more depth, and in practice several.
"""

import logging
from contextlib import suppress

from torch import Tensor

from bnfold.errors import BadInput, CheckFailed
from bnfold.pytorch.recalibration.data import seeded, size_of
from bnfold.pytorch.recalibration.model import Model
from bnfold.pytorch.recalibration.ranks import Group, Share
from bnfold.pytorch.recalibration.statistics import Layer, Moments, pool
from bnfold.pytorch.recalibration.subset import largest_subset
from bnfold.pytorch.signature import Tensors
from bnfold.text import listing

_TOLERANCE = 1e-5
_MOST_REPEATS = 200  # for layers that are applied to their own output

log = logging.getLogger("bnfold")


class Calibration:
    """`measured` has the input of each layer that the last pass reached, and `samples` is the size of that pass."""

    def __init__(self, model: Model, share: Share, group: Group, seed: int) -> None:
        self.measured: dict[str, Moments] = {}
        self.passes = self.samples = 0
        self._model, self._share, self._group, self._seed = model, share, group, seed
        self._kept = share.kept()
        self._subset: Tensors | None = None
        self._swept: dict[str, Moments] = {}
        if len(self._kept) > 1:
            with suppress(BadInput), seeded(seed, model.device):  # some models take their batches only as they come
                self._subset = largest_subset(model, self._kept)

    def settle(self) -> None:
        layers = self._model.layers
        while self.passes < len(layers) + _MOST_REPEATS:
            for step in (self._sweep, self._pass):
                with seeded(self._seed, self._model.device):
                    step()
            wrong = [name for name, moments in self.measured.items() if not layers[name].has(moments, _TOLERANCE)]
            if not wrong:
                return
            # While other layers still move, an overflow may be their doing.
            if not any(self.measured[name].is_finite for name in wrong):
                advice = "look for NaN or infinity in the data and weights"
                raise BadInput(f"the input of {wrong[0]} is not finite: {advice}")
        raise CheckFailed(f"the statistics of {listing(wrong)} do not settle: they feed themselves, or runs differ")

    def _sweep(self) -> None:
        log.info(f"recalibrating: sweep {self.passes + 1}")
        before, self._swept = self._swept, {}

        def exchange(own: tuple[str, Moments] | None) -> bool:
            """Update the layer at which each rank stands, on all of them. Returns whether any stood at one."""
            arrived = pool({}, filter(None, self._group.gather(own)))
            self._swept |= arrived
            for name, moments in arrived.items():
                self._update(name, before.get(name), moments)
            return bool(arrived)

        def observe(layer: Layer, values: Tensor) -> None:
            if layer.name not in self._swept:
                exchange((layer.name, Moments.of(values)))

        if self._subset:
            try:
                self._model.run(self._subset, observe)
            except BadInput:  # too large for the device, say. A fault in the data shows again in the next run
                self._subset = None
        if self._kept and not self._subset:
            self._model.run(self._kept[0], observe)
        while exchange(None):
            pass
        for name in self.measured.keys() - self._swept.keys():
            self._update(name, None, self.measured[name])

    def _update(self, name: str, before: Moments | None, now: Moments) -> None:
        """Give a layer the best estimate, from its input over the subset in the last sweep and in this one."""
        layer, estimate = self._model.layers[name], self.measured.get(name, now)
        if before and name in self.measured:
            estimate = estimate.following(before, now, layer.epsilon)
        # A change that gains nothing would only stir up the rounding in all later layers.
        if estimate.is_finite and not layer.has(estimate, _TOLERANCE / 2):
            layer.assign(estimate)

    def _pass(self) -> None:
        self.passes += 1
        own: dict[str, Moments] = {}
        count = 0
        with self._share.reading() as batches:
            for batch in batches:
                log.info(f"recalibrating: pass {self.passes}, sample {count}")
                self._model.run(batch, lambda layer, values: pool(own, [(layer.name, Moments.of(values))]))
                count += size_of(batch)
        self.samples = sum(self._group.gather(count))
        self.measured = pool({}, (part for parts in self._group.gather(own) for part in parts.items()))
