"""Moments agree with float64 over all the values at once."""

import pytest
import torch
from recalibrated import images

from bnfold.pytorch.recalibration.statistics import Moments


@pytest.mark.parametrize("shape", [(300_000, 3), (40, 3, 50, 50)])
def test_a_large_offset_and_many_values_lose_nothing(shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).relu() + 1e4
    if len(shape) == 4:
        values = values.contiguous(memory_format=torch.channels_last)
    moments = Moments.of(values[:7]) + Moments.of(values[7:])
    variance, mean = torch.var_mean(values.double().transpose(0, 1).flatten(1), 1, correction=0)
    torch.testing.assert_close((moments.mean, moments.variance), (mean, variance), rtol=0, atol=1e-6)


def test_the_whole_follows_a_scale_and_shift_seen_in_a_part():
    values = images()
    changed = 3 * values - 2
    followed = Moments.of(values).following(Moments.of(values[:5]), Moments.of(changed[:5]), epsilon=0)
    variance, mean = torch.var_mean(changed.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close((followed.mean, followed.variance), (mean, variance), rtol=1e-5, atol=0)
