import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from graphs import build, conv_bn, error, save

from bnfold.cli import main

HOSTILE = "[bold]\x1b[2J\u202e$\\frac$\nx"


@pytest.fixture
def stuck(tmp_path):
    return save(build(lambda g: g.bn(g.Tanh(g.image()), name=HOSTILE)), tmp_path / "stuck.onnx")


def test_fold_then_verify(cli, model, tmp_path):
    result = cli("fold", "model.onnx")
    assert result.exit_code == 0 and "BatchNorms  1 -> 0" in result.stdout and result.stderr == ""
    assert error(model, tmp_path / "model.folded.onnx") < 2e-5
    assert "(tolerance 1.0e-04)" in cli("verify", "model.onnx", "model.folded.onnx").stdout


def test_a_value_may_start_with_a_minus(cli, model):
    report = cli("fold", model, "--input-mean", "-1", "--set-shape", "-1,6,6,6", "--json").report
    assert report["verification"]["verdict"] == "equivalent"


def test_inspect_gives_the_account_of_fold_and_writes_nothing(cli, model, tmp_path):
    inspected = cli("inspect", model, "--json").report
    assert list(tmp_path.iterdir()) == [model]
    (outcome,) = inspected["batchnorms"]
    assert outcome.items() >= {"name": "bn", "action": "folded", "detail": "into Conv 'conv'", "cause": None}.items()
    assert inspected == cli("fold", model, "-o", "out.onnx", "--no-verify", "--json").report | {
        "output": None,
        "written": [],
    }
    assert inspected["after"]["bytes"] == (tmp_path / "out.onnx").stat().st_size


def test_exit_statuses_come_with_one_json_report(cli, model, stuck, tmp_path):
    other = save(build(conv_bn, seed=1), tmp_path / "other.onnx")
    double = save(build(conv_bn, dtype=np.float64), tmp_path / "double.onnx")
    commands = [
        (0, "verify", model, model),
        (1, "verify", model, other),
        (1, "fold", stuck, "--require-all"),
        (2, "fold", "missing.onnx"),
        (2, "fold", model, "--seed", "x"),
        (2, "verify", model, model, "--tolerance", "nan"),
        (2, "fold", model, "--custom-ops", "missing.so"),
        (2, "bench", model, model, "--provider", "absent"),
        (3, "fold", double),
        (3, "verify", double, double),
    ]
    for status, *arguments in commands:
        result = cli(*arguments, "--json")
        assert result.exit_code == result.report["exit_status"] == status
        assert bool(result.stderr) == bool(result.report["error"]) == bool(status)
    assert not list(tmp_path.glob("*.folded.*"))


def test_names_stay_text(cli, stuck):
    assert cli("inspect", stuck, "--json").report["batchnorms"][0]["name"] == HOSTILE
    assert r"[bold]\x1b[2J\u202e$\frac$\nx" in cli("inspect", stuck).stdout


def test_a_terminal_gets_progress(model):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    arguments = [sys.executable, "-m", "bnfold", "fold", model.parent]
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how Linux says that the terminal has closed
        while chunk := os.read(ours, 2**16):
            shown += chunk
    assert b"\x1b" not in process.communicate()[0] and process.returncode == 0
    assert b"0/1" in shown and b"model.onnx: running" in shown


@pytest.mark.parametrize("name", main.commands)
def test_help_has_an_example(cli, name):
    assert f"  bnfold {name} " in cli(name, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"numpy", "onnx", "rich"}), (["fold", "model.onnx"], {"torch", "matplotlib"})],
)
def test_commands_import_only_what_they_need(model, arguments, unwanted):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bnfold", *arguments],
        capture_output=True,
        text=True,
        cwd=model.parent,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "click" in imported and not imported & unwanted
