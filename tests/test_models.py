"""The demo's scripts in models/."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

import bnfold


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "models")
    return importlib.import_module


def test_trained_models_export_with_no_flags_and_keep_their_accuracy(tmp_path, script, monkeypatch):
    monkeypatch.setattr("bnfold.commands.timing.race._BLOCK_SECONDS", 0.01)
    script("train").main(tmp_path)
    _, held_out = script("digits").load()
    for name in ("simple", "branched", "slim"):
        checkpoint, plain, folded = (tmp_path / f"{name}{suffix}" for suffix in (".pt", ".onnx", ".folded.onnx"))
        accuracy = script("digits").accuracy(torch.load(checkpoint, weights_only=False), held_out)
        assert accuracy > 0.9
        assert bnfold.export(checkpoint, plain).batchnorms > 0
        report = bnfold.fold(plain, folded)
        assert report.after.batchnorms == 0
        assert name != "slim" or report.after.multiplications < report.before.multiplications / 2
        for model in (plain, folded):
            assert script("accuracy").count_correct(model) == (round(360 * accuracy), 360)
        int8 = bnfold.quantize(plain, tmp_path / f"{name}.int8.onnx", data=tmp_path / "train.npz", samples=100).output
        assert script("accuracy").count_correct(int8)[0] >= 360 * accuracy - 3
        assert int8.stat().st_size < folded.stat().st_size / 2


def test_study_measures_and_plots(tmp_path, script, monkeypatch):
    study = script("study")
    monkeypatch.setattr(study, "BATCH_SIZES", (64,))
    monkeypatch.setattr(study, "LEARNING_RATES", (0.1,))
    training, held_out = script("digits").load(study.SIZE)
    grid, stale = study.grid(training, held_out, 0, epochs=2), study.staleness(training, held_out, 0, epochs=2)
    assert grid[0, 1, 0] > 0.8
    before, after = stale["faded\nimages"]
    assert after > max(before, 0.8)
    study.plot(grid[None], list(stale), np.array([list(stale.values())]), tmp_path / "study.png")
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")
