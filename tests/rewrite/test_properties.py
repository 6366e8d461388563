"""Seeded property tests."""

import onnx
import pytest
from graphs import BN, assert_agrees_at_extremes, error, operators
from random_graphs import random_model

import bnfold
from bnfold.rewrite.propagate.rules.base import RULES

SEEDS = range(400)


@pytest.mark.parametrize("seeds", [SEEDS[start::8] for start in range(8)], ids=str)
def test_folding_keeps_outputs_adds_no_nodes_and_leaves_nothing_to_do(seeds):
    for seed in seeds:
        options = [{}, {}, {}, {"merge": False}, {"adjacent_only": True}][seed % 5] | {"float_only": seed % 4 > 0}
        model = random_model(seed)
        report = bnfold.fold(model, verify=False, **options)
        onnx.checker.check_model(report.model)
        assert error(model, report.model) < 2e-5, seed
        assert len(report.model.graph.node) <= len(model.graph.node), seed
        assert len(report.kept) == operators(report.model)[BN], seed
        if options["float_only"]:  # the limits for int8 are relative to the file that is given
            assert bnfold.fold(report.model, verify=False, **options).model == report.model, seed


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_folding_is_exact_on_empty_batches_and_inputs_of_any_magnitude(seed):
    assert_agrees_at_extremes(model := random_model(seed), bnfold.fold(model, verify=False).model)


def test_the_random_graphs_use_every_operator_that_has_a_rule():
    used = {name for seed in SEEDS for name in operators(random_model(seed))}
    assert RULES.keys() - used == {"Upsample"}  # the older Resize, with the same rule
    assert {"Softplus", "Tanh"} <= used - RULES.keys()  # and some that no map can cross


def test_verification_raises_no_false_alarm():
    for seed in SEEDS[::8]:
        report = bnfold.fold(random_model(seed))
        assert report.verification.equivalent and not report.notes, seed
