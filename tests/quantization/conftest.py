import pytest


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Timing the result takes far longer than quantizing a small graph. The command line's tests do time it."""
    monkeypatch.setattr("bnfold.commands.quantize._timed", lambda report, *_: report)
