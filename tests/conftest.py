import gc
import json

import pytest
from click.testing import CliRunner
from graphs import build, conv_bn, save
from programs import EXTERNAL

from bnfold.cli import main


def pytest_collection_finish():
    """Each garbage collection would otherwise scan all of torch, which takes longer than most tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in an empty folder. With --json, the result has the parsed `report`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        result.report = json.loads(result.stdout) if "--json" in arguments else None
        return result

    return run


@pytest.fixture
def model(tmp_path):
    return save(build(conv_bn), tmp_path / "model.onnx")


@pytest.fixture
def external(tmp_path):
    return save(build(conv_bn), tmp_path / "m.onnx", **EXTERNAL)
