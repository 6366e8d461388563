"""A BatchNorm that stays becomes a depthwise Conv, or the nearest thing."""

import numpy as np
import pytest
from graphs import MIXED, TOLERANCE, build, error, left, session

import bnfold


@pytest.mark.parametrize(
    ("rank", "dtype", "becomes"),
    [
        *((rank, np.float32, "Conv") for rank in (3, 4, 5, 6)),
        (4, np.float16, "Conv"),
        (2, np.float32, "Add Mul"),
        (4, np.float64, "Add Mul"),
    ],
)
def test_every_rank_and_type(rank, dtype, becomes):
    model = build(lambda g: g.bn(g.input("batch", 6, *[3] * (rank - 2)), gamma=MIXED, name="bn"), dtype=dtype)
    report = bnfold.fold(model, as_conv=True, require_all=True)
    (outcome,) = report.batchnorms
    assert left(report) == becomes and error(model, report.model) < TOLERANCE[dtype]
    assert (outcome.name, outcome.action, report.after.batchnorms) == ("bn", "converted", 0)
    assert "an input of its graph" in outcome.detail


def test_what_can_fold_still_does_and_what_is_spared_stays():
    model = build(lambda g: g.bn(g.Tanh(g.bn(g.conv(g.image()))), name="spared"))
    assert left(bnfold.fold(model, as_conv=True, keep="spared")) == "BatchNormalization Conv Tanh"


def test_a_large_mean_is_subtracted_first():
    def recipe(g):
        return g.BatchNormalization(g.input(1, 6, 8), g.positive(6), g.normal(6), np.full(6, 300.0), g.positive(6))

    model, x = build(recipe, dtype=np.float16), np.random.default_rng(0).normal(300, 1, (1, 6, 8)).astype(np.float16)
    report = bnfold.fold(model, as_conv=True)
    (want,), (got,) = (session(each).run(None, {"x0": x}) for each in (model, report.model))
    assert left(report) == "Conv Sub"
    np.testing.assert_allclose(got, want, atol=1e-2)
