"""Seeded property tests of the passes that take out multiplications."""

from collections import Counter

import onnx
import pytest
from graphs import assert_agrees_at_extremes, error
from random_graphs import model_with_dead_channels

import bnfold


@pytest.fixture(autouse=True)
def small_graphs_count(monkeypatch):
    for name, value in {"CHANNEL_BLOCK": 2, "_NODE_COST": 0, "_STORE_COST": 0}.items():
        monkeypatch.setattr(f"bnfold.rewrite.policy.runtimes.{name}", value)


@pytest.mark.parametrize("seeds", [range(120), range(120, 240)], ids=str)
def test_shrinking_keeps_outputs_and_adds_no_multiplications(seeds):
    exercised = Counter()
    for seed in seeds:
        model = model_with_dead_channels(seed)
        report = bnfold.fold(model, verify=False, merge=False)
        onnx.checker.check_model(report.model)
        assert error(model, report.model) < 2e-5, seed
        assert_agrees_at_extremes(model, report.model)
        assert report.after.multiplications <= report.before.multiplications, seed
        exercised.update(
            name for name in ("channels_removed", "layers_joined", "layers_reordered") if getattr(report, name)
        )
    assert len(exercised) == 3 and exercised["channels_removed"] > 10


def test_verification_raises_no_false_alarm():
    for seed in range(0, 240, 8):
        report = bnfold.fold(model_with_dead_channels(seed))
        assert not any("failed its check" in note for note in report.notes), seed
