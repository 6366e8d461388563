"""Giving each BatchNorm the moments that its input has in the final model.

A layer's input is final once every BatchNorm upstream of it is. So each pass over the data settles the layers that
have none left to wait for.
"""

import logging
from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnfold.errors import BadInput, CheckFailed
from bnfold.pytorch.recalibration.data import size_of
from bnfold.pytorch.recalibration.moments import Moments
from bnfold.pytorch.recalibration.ranks import Group, Share
from bnfold.pytorch.recalibration.survey import Survey
from bnfold.pytorch.signature import Signature, Tensors
from bnfold.pytorch.user_code import blaming, listing
from bnfold.pytorch.watching import BatchNormWatch
from bnfold.reports import Movement

# For layers that are applied to their own output, and so are settled by repetition.
_STILL = 2e-6
_MOST_REPEATS = 200

log = logging.getLogger("bnfold")


class _Enough(BaseException):
    """Ends a run after the last layer that is needed. The model's own `except Exception` does not catch it."""


class Layer:
    """The statistics of one BatchNorm, which gets some if it has none."""

    def __init__(self, name: str, module: _BatchNorm, device: torch.device) -> None:
        self.name, self._epsilon = name, module.eps
        self._had_statistics = module.running_mean is not None
        if module.running_mean is None or module.running_var is None:
            module.running_mean = torch.zeros(module.num_features, device=device)
            module.running_var = torch.ones(module.num_features, device=device)
            module.num_batches_tracked = torch.tensor(0, device=device)
            module.track_running_stats = True
        self.mean, self.variance = module.running_mean, module.running_var
        self._original = self._moments()

    def assign(self, moments: Moments) -> bool:
        """Returns whether that made a difference."""
        if not (moments.mean.isfinite() & moments.variance.isfinite()).all():
            raise BadInput(f"the input of {self.name} is not finite: look for NaN or infinity in the data and weights")
        before = self._moments()
        self.mean.copy_(moments.mean)
        self.variance.copy_(moments.variance)
        shift, ratio = self._distance(before)
        return not (shift < _STILL and abs(ratio - 1) < _STILL)

    def movement(self) -> Movement:
        return (
            Movement(self.name, *self._distance(self._original))
            if self._had_statistics
            else Movement(self.name, None, None)
        )

    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.mean.double(), (self.variance.double() + self._epsilon).sqrt()

    def _distance(self, before: tuple[Tensor, Tensor]) -> tuple[float, float]:
        (old_mean, old_std), (mean, std) = before, self._moments()
        ratios = std / old_std
        return float(((mean - old_mean).abs() / std).max()), float(ratios[ratios.log().abs().argmax()])


class Calibration:
    def __init__(self, module: nn.Module, share: Share, group: Group, device: torch.device) -> None:
        modules = [(name or "model", m) for name, m in module.named_modules() if isinstance(m, _BatchNorm)]
        self.layers = {name: Layer(name, layer, device) for name, layer in modules}
        self.pending = set(self.layers)
        self.passes = self.samples = 0
        self._signature, self._share, self._group, self._device = Signature(module), share, group, device
        self._names = {id(layer.mean): name for name, layer in self.layers.items()}
        self._survey = Survey(self._run, self._names)

    def settle(self) -> None:
        """Afterwards `pending` has only the layers that no sample reaches."""
        repeats = 0
        while not self.passes or self._waiting():
            is_loop = bool(self.passes) and not self._ready()
            moments = self._measure(everything=is_loop)
            due = self._waiting() if is_loop else self._ready()
            moved = [name for name in due & moments.keys() if self.layers[name].assign(moments[name])]
            if not (is_loop and moved):
                self.pending -= due
            elif (repeats := repeats + 1) > _MOST_REPEATS + len(due):
                raise CheckFailed(f"the statistics of {listing(sorted(moved))} feed themselves and do not settle")

    def _waiting(self) -> set[str]:
        return self.pending & self._survey.upstream.keys()

    def _ready(self) -> set[str]:
        return {name for name in self._waiting() if self.pending.isdisjoint(self._survey.upstream[name])}

    def _measure(self, everything: bool) -> dict[str, Moments]:
        """One pass over the data, pooled over the ranks."""
        self.passes += 1
        own: dict[str, Moments] = {}
        count = 0
        for batch in self._share:
            done = len(self.layers) - len(self.pending)
            log.info(f"recalibrating: {done} of {len(self.layers)} BatchNorms done, pass {self.passes}, sample {count}")
            self._survey.cover(batch)
            self._observe(batch, self._waiting() if everything else self._ready(), own)
            count += size_of(batch)

        pooled: dict[str, Moments] = {}
        parts = self._group.gather((count, own, self._survey.upstream))
        for _, moments, upstream in parts:
            self._survey.add(upstream)
            for name, part in moments.items():
                _pool(pooled, name, part)
        total = sum(count for count, _, _ in parts)
        if self.samples not in (0, total):
            raise BadInput(f"the data gave {self.samples} samples and then {total}: it must be the same in each pass")
        self.samples = total
        return pooled

    def _observe(self, batch: Tensors, wanted: set[str], moments: dict[str, Moments]) -> None:
        calls_left = Counter({name: self._survey.most_calls[name] for name in wanted})

        def observe(tensor: Tensor, running_mean: Tensor | None) -> None:
            if (name := self._names.get(id(running_mean))) in wanted:
                if tensor.numel():
                    _pool(moments, name, Moments.of(tensor))
                calls_left[name] -= 1
                if not +calls_left:
                    raise _Enough

        with suppress(_Enough), BatchNormWatch(observe):
            self._run(batch)

    def _run(self, batch: Tensors) -> None:
        shapes = ", ".join(f"{list(tensor.shape)} of {tensor.dtype}" for tensor in batch.values())
        with blaming(f"the model does not run on a batch {shapes}", "The data must be prepared as it was for training"):
            # A copy, because a model may change its input in place.
            self._signature.call({name: tensor.to(self._device, copy=True) for name, tensor in batch.items()})


def _pool(moments: dict[str, Moments], name: str, part: Moments) -> None:
    moments[name] = moments[name] + part if name in moments else part
