"""Work on the second core: it ends with the call that started it, and is not done twice."""

import threading

import numpy as np
import pytest
from graphs import Builder, build

import bnfold
from bnfold.check.runtime import Runtime, Session
from bnfold.check.workers import Workers


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_fold_stops_the_original_that_runs_ahead(monkeypatch, tmp_path, error):
    g = Builder()
    inputs = [g.info("i", [], np.int64), g.info("more", [], bool), g.info("state", [6])]
    body = g.body(lambda: [g.info(g.Identity("more"), [], bool), g.Tanh("state")], inputs)
    endless = g.model(g.Loop("", g.const(True, bool), g.input(6), body=body))
    started, ended, run = threading.Event(), [], Session.run

    def watched_run(*arguments):
        started.set()
        try:
            return run(*arguments)
        finally:
            ended.append(threading.current_thread())

    def interrupt(*_):
        assert started.wait(30)
        raise error

    monkeypatch.setattr("bnfold.limits.RUN_SECONDS", 3600)
    monkeypatch.setattr(Session, "run", watched_run)
    monkeypatch.setattr("bnfold.commands.attempts.optimize", interrupt)
    with pytest.raises((error, bnfold.BnfoldError)):
        bnfold.fold(endless, tmp_path / "out.onnx")
    assert len(ended) == 1 and not ended[0].is_alive() and not list(tmp_path.iterdir())


def test_whoever_waits_for_results_takes_over_the_items_that_have_not_started():
    is_free = threading.Event()
    with Workers(1) as workers:
        workers.submit(is_free.wait, 30)
        results = workers.map_later(lambda item: (item, threading.current_thread()), [1, 2, 3])()
        is_free.set()
    assert results == [(item, threading.current_thread()) for item in (1, 2, 3)]


def loaded_files(monkeypatch):
    files, open_ = [], Runtime.open
    monkeypatch.setattr(Runtime, "open", lambda self, file: files.append(file) or open_(self, file))
    return files


def test_an_original_that_takes_any_size_runs_in_one_session(monkeypatch):
    files = loaded_files(monkeypatch)
    report = bnfold.fold(build(lambda g: g.bn(g.conv(g.input(1, 6, "height", "width")))))
    assert len({shapes["x0"] for shapes in report.verification.input_shapes}) == 3
    assert [file.name for file in files].count("the model") == 1


@pytest.mark.parametrize("small_bytes", [0, 2**27])
def test_an_original_that_refuses_odd_sizes_is_checked_on_others(monkeypatch, small_bytes):
    monkeypatch.setattr("bnfold.check.baseline.SMALL_MODEL_BYTES", small_bytes)
    report = bnfold.fold(build(lambda g: g.SpaceToDepth(g.bn(g.conv(g.input(1, 6, "height", "width"))), blocksize=2)))
    assert not report.kept and not report.notes
    assert len({shapes["x0"] for shapes in report.verification.input_shapes}) == 2
