"""Several models in one call."""

import numpy as np
import pytest
from graphs import build, conv_bn, error, save

import bnfold


def models(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        save(build(conv_bn, seed=seed), root / name)
    return [root / name for name in names]


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_failure_stops_no_other_model_and_the_highest_status_is_the_calls(cli, tmp_path):
    (good,) = models(tmp_path, "in/z.onnx")
    save(build(conv_bn, dtype=np.float64), tmp_path / "in/a.onnx")  # onnxruntime has no such Conv
    for name in ("b.onnx", "._z.onnx", "notes.txt"):
        (tmp_path / "in" / name).write_text("<html>")
    result = cli("fold", "in", "missing.onnx", "-o", "out/", "--json")
    assert result.exit_code == result.report["exit_status"] == 3
    assert [entry["exit_status"] for entry in result.report["models"]] == [3, 2, 0, 2]
    assert files(tmp_path / "out") == ["z.folded.onnx"] and error(good, tmp_path / "out/z.folded.onnx") < 2e-5
    assert "web page" in cli("inspect", "in").stderr


def test_a_fault_of_ours_stops_no_other_model_either(cli, tmp_path, monkeypatch):
    models(tmp_path, "a.onnx", "b.onnx")
    faults = [None, KeyError("bug")]

    def check_structure(*_):
        if fault := faults.pop():
            raise fault

    monkeypatch.setattr("bnfold.files.load.check_structure", check_structure)
    result = cli("inspect", ".", "--json")
    assert [entry["exit_status"] for entry in result.report["models"]] == [4, 0]
    assert result.exit_code == 4 and "in check_structure" in result.stderr


def test_namesakes_keep_their_folders(tmp_path):
    sources = models(tmp_path, "runs/1/m.onnx", "runs/2/m.onnx", "other/n.onnx")
    report = bnfold.fold([*sources, sources[0].parent], tmp_path / "out")
    assert files(tmp_path / "out") == ["1/m.folded.onnx", "2/m.folded.onnx", "n.folded.onnx"]
    assert len(report.models) == 3 and all(error(each.source, each.report.output) < 2e-5 for each in report.models)


def test_no_result_replaces_another_model_or_its_result(tmp_path):
    first, second, victim = models(tmp_path, "m.onnx", "m.bak", "n.onnx")
    (tmp_path / "n.folded.onnx").symlink_to(first)
    with pytest.raises(bnfold.BadInput, match="2 of 3") as raised:
        bnfold.fold([first, second, victim], tmp_path)
    assert [entry.source for entry in raised.value.report.failed] == [second, victim]
    assert error(build(conv_bn), first) == 0 and error(first, tmp_path / "m.folded.onnx") < 2e-5


def test_a_second_run_does_not_fold_the_results_of_the_first(cli, tmp_path):
    models(tmp_path, "a.onnx", "b.onnx")
    assert cli("fold", ".").exit_code == 0
    before = files(tmp_path)
    for arguments in (["."], before, [".", "-o", "."]):
        assert cli("fold", *arguments, "--json").report["skipped"] == ["a.folded.onnx", "b.folded.onnx"]
    assert files(tmp_path) == before and len(cli("inspect", *before, "--json").report["models"]) == 4


def test_where_results_go(cli, model, tmp_path):
    assert cli("fold", model, "-o", "out/", "--json").report["models"][0]["report"]["output"] == "out/model.folded.onnx"
    assert "name a folder" in cli("fold", model, model, "-o", "one.onnx").stderr
    assert not bnfold.fold([model]).models[0].report.kept and len(files(tmp_path)) == 2
    bnfold.fold([model], lambda source: tmp_path / "same" / source.name)
    assert files(tmp_path / "same") == ["model.onnx"]
    for wrong in ([], [build(conv_bn)], build(conv_bn), f"{tmp_path}/nothing/"):
        with pytest.raises(bnfold.BadInput):
            bnfold.fold(wrong, tmp_path)
