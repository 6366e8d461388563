"""The laws of maps and layers, with PyTorch's convolution as the truth."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bnfold.algebra.affine import Affine, along, joined
from bnfold.algebra.blocked import Blocked
from bnfold.algebra.channels import ValueRange, narrowed, needs_of, output_range_for, spreading, without_constants
from bnfold.algebra.combine import chained, regrouped, total
from bnfold.algebra.dims import product, ratio, unknown
from bnfold.algebra.linear import Linear, Weights
from bnfold.algebra.norm import Norm
from bnfold.algebra.precision import PRECISIONS
from bnfold.algebra.window import Taps, Window
from bnfold.rewrite.policy.runtimes import Width, rounded_up

CHANNELS = 4


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def x(rng):
    return rng.normal(size=(2, CHANNELS, 23, 20))


def any_map(rng):
    return along(-3, rng.uniform(0.5, 2, CHANNELS) * rng.choice([-1, 1], CHANNELS), rng.normal(size=CHANNELS))


def any_layer(rng, padded=True, groups=None, window=None):
    groups = groups or rng.choice([1, 2, 4])
    axes = (Taps(*rng.integers(1, (4, 3, 3)).tolist(), *(padded * rng.integers(0, 3, 2)).tolist()) for _ in range(2))
    window = window or Window(tuple(axes))
    weights = rng.normal(size=(groups, CHANNELS // groups, CHANNELS // groups, *window.kernel))
    return Linear(Weights.of(weights), window, *rng.normal(size=(3, CHANNELS)))


def run(layer, x):
    (_, strides, dilations, before, after), weights = zip(*layer.window.axes, strict=True), layer.weights.read()
    x = np.pad(x * layer.in_scale[:, None, None], [(0, 0), (0, 0), *zip(before, after, strict=True)])
    kernel = torch.tensor(weights.reshape(-1, *weights.shape[2:]), dtype=torch.float64)
    y = torch.conv2d(torch.tensor(x), kernel, None, strides, 0, dilations, int(layer.groups)).numpy()
    return y * layer.out_scale[:, None, None] + layer.bias[:, None, None]


def same(a, b):
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-10, atol=1e-10)


def test_maps_compose_and_undo(rng, x):
    first, second = any_map(rng), any_map(rng)
    assert same(first.then(second)(x), second(first(x)))
    assert same(second.undoing(first)(first(x)), second(x))


@pytest.mark.parametrize("shape", [(2, -1), (2, 2, 2, 460), (8, 23, 20)])
def test_a_map_follows_a_reshape(rng, x, shape):
    step, y = any_map(rng), x.reshape(shape)
    assert same(step.reshaped(x.shape, y.shape)(y), step(x).reshape(shape))


def test_a_map_follows_a_concatenation(rng, x):
    step = any_map(rng)
    whole = joined([(slice(4, 8), step)], 12, -3, 4)
    assert same(whole(np.concatenate([x] * 3, 1)), np.concatenate([x, step(x), x], 1))


def test_a_layer_absorbs_a_map_on_either_side(rng, x):
    layer, unpadded, step = any_layer(rng), any_layer(rng, padded=False), any_map(rng)
    assert same(run(layer.after(step), x), step(run(layer, x)))
    assert same(run(unpadded.before(step), x), run(unpadded, step(x)))
    assert same(run(layer.before(Affine(step.scale)), x), run(layer, step.scale * x))


def test_a_shift_does_not_pass_padding(rng):
    with pytest.raises(Blocked, match="border"):
        any_layer(rng, window=Window((Taps(3, after=1),) * 2)).before(any_map(rng))


def test_a_batchnorm_absorbs_a_map_on_either_side(rng, x):
    def normalized(norm, x):
        gamma, beta, mean, variance = map(torch.tensor, norm.arrays(np.dtype(np.float64)))
        return torch.nn.functional.batch_norm(torch.tensor(x), mean, variance, gamma, beta, eps=0.1).numpy()

    norm, step = Norm.of(*rng.uniform(0.5, 2, (4, CHANNELS)), 0.1, -3), any_map(rng)
    assert same(normalized(norm, x), norm.transform(x))
    assert same(normalized(norm.before(step), x), norm.transform(step(x)))
    assert same(normalized(norm.after(step), x), step(norm.transform(x)))


def test_layers_in_a_row(rng, x):
    first, second = any_layer(rng), any_layer(rng, padded=False)
    assert same(run(chained(first, second), x), run(second, run(first, x)))
    single = replace(any_layer(rng, window=Window((Taps(1, 2, 1, 1, 0), Taps()))), bias=np.zeros(CHANNELS))
    assert same(run(chained(single, first), x), run(first, run(single, x)))


def test_layers_side_by_side(rng, x):
    def centred():
        sizes = zip(rng.integers(0, 3, 2).tolist(), rng.integers(1, 3, 2).tolist(), strict=True)
        return Window(tuple(Taps(2 * half + 1, 2, step, half * step, half * step) for half, step in sizes))

    first, second = (any_layer(rng, window=centred()) for _ in range(2))
    window = first.window.union(second.window, (unknown(), unknown()))
    assert same(run(total([first, second], window), x), run(first, x) + run(second, x))


def test_groups_are_blocks_of_a_dense_layer(rng, x):
    layer = any_layer(rng)
    assert same(run(Linear(Weights.of(regrouped(layer, 1)), layer.window, layer.bias), x), run(layer, x))


def test_constant_inputs_go_into_the_bias_or_another_constant(rng, x):
    layer, levels, kept = (
        any_layer(rng, groups=1),
        rng.normal(size=CHANNELS) * [0, 1, 1, 1],
        np.array([1, 1, 0, 1], bool),
    )
    x[:, 1:] = levels[1:, None, None]
    smaller = narrowed(without_constants(layer, levels * ~kept, levels * kept), np.ones(CHANNELS, bool), kept)
    assert same(run(smaller, x[:, kept]), run(layer, x))


def test_constant_filters_are_spread_back(rng, x):
    live = np.array([1, 0, 1, 0], bool)
    layer = any_layer(rng, groups=1).after(along(-3, live, 1.0))
    assert same(run(spreading(layer, live), run(narrowed(layer, live, np.ones(CHANNELS, bool)), x)), run(layer, x))


def test_value_ranges_bound_what_a_layer_gives(rng, x):
    layer, level, spread = any_layer(rng), rng.normal(size=CHANNELS), rng.random(CHANNELS)
    y, bounds = (
        run(layer, along(-3, spread, level)(np.sign(x))),
        output_range_for(layer, ValueRange.around(level, spread)),
    )
    assert (np.abs(y - bounds.center[:, None, None]) <= bounds.radius[:, None, None] + 1e-12).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_reductions_over_large_weights_miss_no_filter(dtype, inputs_first):
    rng = np.random.default_rng(0)
    array = rng.normal(size=(2, 171, 171, 3)).astype(dtype)
    array = array.swapaxes(1, 2) if inputs_first else array
    level, wide = rng.normal(size=342), array.astype(np.float64)
    layer = Linear(Weights.of(array), Window((Taps(3),)), np.zeros(342), in_shift=level)
    terms = wide * level.reshape(2, 1, -1, 1)
    assert same(layer.response(level), terms.sum((2, 3)).ravel())
    cancelled = np.sqrt((terms**2).sum((2, 3))).max()
    assert layer.cancelled(harmless=0) == pytest.approx(cancelled) and layer.cancelled(harmless=np.inf) >= cancelled

    array[0, 5, 7, 1], array[1, -1, -1, -1] = -np.inf, -np.nan
    assert np.array_equal(Weights.of(array).peaks, abs(array).max((2, 3)).ravel(), equal_nan=True)


def test_a_channel_is_needed_if_any_one_filter_needs_it(rng):
    weights = rng.normal(size=(2, 32, 8, 1))
    weights[:, :, :4] = 0
    for channel, size in enumerate([1e-3, 1e-20]):  # the weakest filter of the second group is their only reader
        weights[1, 9, channel] = size
    weights[1, 9, 4:] *= 1e-3
    layer = Linear(Weights.of(weights), Window((Taps(),)), np.ones(64))
    needs = needs_of(layer, ValueRange.around(np.full(16, 2.0), np.ones(16)), PRECISIONS[1])
    assert (
        np.flatnonzero(~needs.variation).tolist() == np.flatnonzero(~needs.constant).tolist() == [0, 1, 2, 3, 9, 10, 11]
    )


def test_every_width_ends_as_a_multiple_of_16_or_whole(rng):
    needed, channels = rng.random(168) < 0.3, np.arange(168)
    widths = [Width(channels[:40]), Width(channels[40:], groups=4), Width(channels[40:104])]
    kept = rounded_up(needed, widths, rng.random(168))
    assert kept[needed].all() and not kept.all()
    assert all(kept[width.channels].sum() % 16 == 0 or kept[width.channels].all() for width in widths)
    assert len(set(kept[40:].reshape(4, -1).sum(axis=1))) == 1


def test_open_sizes_divide_only_where_they_must():
    batch, height = unknown(), unknown()
    assert ratio(product([batch, 6, height]), product([height, 2])) == 3 * batch
    assert ratio(6 * batch, height) is None and ratio(6 * batch, 4) is None
