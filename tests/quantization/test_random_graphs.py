"""Seeded property tests. The cost model would leave such small graphs in float, so chance chooses in its place."""

import numpy as np
import onnx
import pytest
from quantized import least_snr, rows_for
from random_graphs import random_model

import bnfold
from bnfold.quantization.operations import Kind


def by_chance(seed):
    def select(operations, *_):
        is_chosen = np.random.default_rng(seed).random(len(operations)) < (1, 0.6)[seed % 2]
        first = next(each for each in operations if each.kind is Kind.LAYER)
        return [each for each, chosen in zip(operations, is_chosen, strict=True) if chosen or each is first]

    return select


@pytest.mark.parametrize("seed", range(30))
def test_any_choice_of_operations_gives_a_faithful_model(seed, monkeypatch):
    monkeypatch.setattr("bnfold.quantization.search.select", by_chance(seed))
    model = random_model(seed)
    try:
        report = bnfold.quantize(model, data=rows_for(model, 100), min_snr=-100)  # so that no retry hides a fault
    except (bnfold.BadInput, bnfold.CouldNotVerify) as refusal:
        assert "nothing to quantize" in str(refusal) or "same result" in str(refusal) or "only zeros" in str(refusal)
        return
    onnx.checker.check_model(report.model, full_check=True)
    assert least_snr(model, report.model, rows_for(model, 50, seed=1)) > 15
