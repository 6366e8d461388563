"""The report reads at a glance, whatever the model."""

from dataclasses import replace

import pytest
from graphs import build, save

import bnfold
from bnfold.cli.render.fold import at_a_glance, in_full
from bnfold.cli.render.lines import rounded, shapes
from bnfold.cli.reporting import show
from bnfold.reports import Outcome


def stuck(g):
    x = g.image()
    for number in range(40):
        x = g.bn(g.Tanh(x, name=f"{'a/long/path/' * 12}{number}"), name=f"bn{number}")
    return g.Tanh(x)


def test_what_stays_is_grouped_by_cause_and_inspect_has_each(cli, tmp_path):
    model = save(build(stuck), tmp_path / "m.onnx")
    lines = cli("fold", model).stdout.splitlines()
    assert lines[0] == "BatchNorms  40 -> 40" and len(lines) < 15 and max(map(len, lines)) <= 200
    labels = [line[:12].strip() for line in lines]
    assert labels.index("Verdict") < labels.index("Kept") < labels.index("such as") < labels.index("advice")
    assert "40 BatchNorms" in lines[labels.index("Kept")]
    assert all(f" bn{number}: " in cli("inspect", model).stdout for number in (0, 39))


@pytest.mark.parametrize(("causes", "notes"), [(0, 50), (50, 0), (50, 50), (3, 3)])
def test_the_report_fits_a_screen(model, tmp_path, capsys, causes, notes):
    words = "\x1b long " * 200
    report = replace(
        bnfold.fold(model),
        batchnorms=tuple(Outcome("n" * 500, "kept", words, f"cause {n}", words) for n in range(causes)),
        notes=tuple(f"note {n} {words}" for n in range(notes)),
        unmerged=(Outcome("sum", "kept", "why it stays apart"),),
        output=tmp_path / ("folder/" * 50),
    )
    show(report, at_a_glance)
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 30 and max(map(len, text.splitlines())) <= 200
    assert ("cause 0" in text, "note 0" in text) == (causes > 0, notes > 0) and "which --json lists" in text
    show(report, in_full)
    text = capsys.readouterr().out
    assert text.count("\nNote ") == notes and text.count("\nKept ") == causes and "why it stays apart" in text


def test_no_input_shape_is_printed_twice():
    assert shapes({"x": (1, 3), "k": ()}, {"x": (1, 3), "k": ()}, {"x": (2, 3), "k": ()}) == "x 1x3, 2x3; k scalar"


def test_sizes_have_three_digits():
    assert [rounded(size, "B") for size in (0, 999, 1234, 999_600, 46_750_001)] == [
        "0 B",
        "999 B",
        "1.23 kB",
        "1 MB",
        "46.8 MB",
    ]


def test_the_table_has_a_row_for_each_model(cli, model):
    header, good, bad, *_ = cli("fold", model.name, "missing.onnx").stdout.splitlines()
    assert good[header.index("BatchNorms") :].startswith("1 -> 0") and good.endswith("equivalent")
    assert bad.startswith("missing.onnx") and bad[header.index("Result") :] == "failed with status 2"
