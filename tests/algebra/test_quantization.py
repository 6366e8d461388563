"""The algebra of int8, against brute force and against real rounding."""

from itertools import combinations

import numpy as np
import pytest

from bnfold.algebra.combine import identity
from bnfold.algebra.graphs import Choice, components
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.rounding import rounded
from bnfold.algebra.statistics import Tally
from bnfold.algebra.steps import Activation, choose_steps

SIZES = np.logspace(-2, 2, 8)


def statistics_of(samples):
    """From [sample, position, channel]."""
    tally = Tally(samples.shape[-1])
    for x in samples:
        tally.add(np.full(x.shape[1], len(x)), (x > 0).sum(0), x.sum(0), (x**2).sum(0), x.max(0), x.min(0))
    return tally.statistics(slice(None))


def noise_at(x, steps, zero_point):
    codes = np.clip(np.rint(x / steps) + zero_point, 0, 255)
    return np.square((codes - zero_point) * steps - x).mean((0, 1))


@pytest.mark.parametrize("seed", range(20))
def test_the_minimum_cut_is_the_cheapest_choice(seed):
    rng, choice = np.random.default_rng(seed), Choice()
    terms = [(rng.integers(3), *(set(rng.integers(0, 6, 2).tolist()) for _ in "ab"), rng.random()) for _ in range(14)]
    for kind, some, others, cost in terms:
        (choice.if_any, choice.unless_all, choice.if_mixed)[kind](*([some, others] if kind == 2 else [some]), cost)

    def total(chosen):
        return sum(cost * bool((a & chosen, a - chosen, a & chosen and b - chosen)[kind]) for kind, a, b, cost in terms)

    cheapest = min(total(set(chosen)) for size in range(7) for chosen in combinations(range(6), size))
    assert total(choice.best()) == pytest.approx(cheapest)


def test_components_are_named_by_their_lowest_vertex():
    assert components(7, [6, 5, 4, 3], [5, 4, 1, 2]).tolist() == [0, 1, 2, 2, 1, 1, 1]


def test_a_tally_gives_the_moments_and_refuses_what_is_not_finite():
    x = np.maximum(np.random.default_rng(0).normal(size=(30, 50, 8)), 0) * SIZES
    found = statistics_of(x)
    assert np.allclose(
        [found.mean, found.variance, found.nonzero], [x.mean((0, 1)), x.var((0, 1)), (x > 0).mean((0, 1))]
    )
    assert found.positions == 50 and not found.is_signed and statistics_of(x - 1).is_signed
    x[3, 3, 3] = np.inf
    with np.errstate(invalid="ignore"):
        assert statistics_of(x) is None


@pytest.mark.parametrize("distribution", ["normal", "laplace", "exponential"])
def test_each_step_is_within_4_db_of_the_best_for_samples_that_were_not_seen(distribution):
    """Steps err on the wide side, since a model suffers more from clipped peaks than from as much rounding noise."""
    seen, unseen = np.split(getattr(np.random.default_rng(0), distribution)(size=(400, 100, 8)) * SIZES, [100])
    steps = choose_steps([Activation(statistics_of(seen), 1 / SIZES**2, np.arange(8), 0)], [])
    chosen, zero_point = steps.relative * steps.scales, steps.zero_points[0]
    best = np.min([noise_at(unseen, chosen * factor, zero_point) for factor in np.geomspace(0.3, 3, 15)], axis=0)
    assert np.median(noise_at(unseen, chosen, zero_point) / best) < 2.5
    assert (zero_point == 0) == (distribution == "exponential")


def test_saturation_stands_in_for_a_clip():
    x = np.clip(np.random.default_rng(0).normal(size=(50, 100, 8)) * SIZES, 0, 6)
    steps = choose_steps([Activation(statistics_of(x), np.ones(8), np.arange(8), 0, ceiling=6)], [])
    tops = 255 * steps.relative * steps.scales
    assert (tops <= 6 + 1e-9).all() and tops[-1] == pytest.approx(6) and tops[0] < 0.1


def conv(weights, bias):
    return Linear(Weights.of(weights[None]), identity(1, 2).window, bias)


def test_rounded_weights_are_close_fit_in_pairs_and_keep_the_mean():
    rng = np.random.default_rng(0)
    weights, bias, mean = (
        rng.normal(1, 1, (8, 16, 3, 3)) * SIZES[:, None, None, None],
        rng.normal(size=8),
        rng.random(16),
    )
    codes, steps, offsets = rounded(conv(weights, bias), 1e-3, mean)
    restored = codes * steps[:, None, None, None]
    assert (abs(restored - weights).max((1, 2, 3)) < 2 * steps).all()
    assert abs(np.moveaxis(codes, 1, -1).reshape(-1, 2).sum(1)).max() <= 128
    drift = (restored - weights).sum((2, 3)) @ mean + offsets * steps * 1e-3 - bias
    assert (abs(drift) < 0.01 * steps).all()


def test_with_three_channels_the_pairs_of_both_runtimes_fit():
    weights = np.random.default_rng(0).normal(1, 0.3, (64, 3, 7, 7))
    taps = np.moveaxis(rounded(conv(weights, np.zeros(64)), 1, np.zeros(3)).weights, 1, -1).astype(int)
    in_onnxruntime, in_openvino = taps.reshape(64, -1)[:, :-1].reshape(-1, 2).sum(1), taps[..., :2].sum(-1)
    assert in_onnxruntime.max() == in_openvino.max() == 128


def test_a_bias_far_larger_than_its_weights_does_not_overflow():
    _, steps, offsets = rounded(conv(np.full((2, 4, 1, 1), 1e-12), np.array([5.0, -5])), 1e-3, np.zeros(4))
    assert np.allclose(offsets * steps * 1e-3, [5, -5])
