"""The exit status tells what was done, whatever becomes of the report."""

import os
from pathlib import Path

import pytest
from programs import command

import bnfold


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(("error", "status"), [(KeyError("bug"), 4), (MemoryError(), 2), (KeyboardInterrupt(), 130)])
def test_what_nobody_foresaw(cli, model, tmp_path, monkeypatch, error, status):
    monkeypatch.setattr("bnfold.files.save.in_pieces", raising(error))
    result = cli("fold", model, "--json")
    assert result.exit_code == result.report["exit_status"] == status
    assert ("in fail" in result.stderr) == (status == 4) and list(tmp_path.iterdir()) == [model]


def test_python_gets_the_fault_as_its_cause_and_a_wrong_call_as_usual(model, monkeypatch):
    with pytest.raises(TypeError, match="shrnk"):
        bnfold.fold(model, shrnk=False)
    monkeypatch.setattr("bnfold.files.load.check_structure", raising(bug := KeyError("bug")))
    with pytest.raises(bnfold.InternalError) as raised:
        bnfold.inspect(model)
    assert raised.value.__cause__ is bug


def test_a_reader_that_has_left(model):
    reader, writer = os.pipe()
    os.close(reader)
    result = command("fold", model, stdout=writer)
    assert (result.returncode, result.stderr) == (0, "") and model.with_suffix(".folded.onnx").exists()


def test_closed_streams(model):
    assert command("fold", model, "--json", preexec_fn=lambda: os.closerange(0, 3)).returncode == 0
    assert bnfold.verify(model, model.with_suffix(".folded.onnx"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_fails_only_a_command_that_has_nothing_but_its_report(model):
    with Path("/dev/full").open("w") as full:
        folded, inspected = (command(name, model, "--json", stdout=full) for name in ("fold", "inspect"))
        assert command("fold", "missing.onnx", "--json", stdout=full, stderr=full).returncode == 2
    assert (folded.returncode, inspected.returncode) == (0, 2)
    assert folded.stderr == inspected.stderr == "bnfold: cannot print the report: No space left on device\n"
