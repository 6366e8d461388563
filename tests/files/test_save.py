"""Whatever happens while a model is written, no file comes to harm."""

import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from graphs import Builder, build, conv_bn, error, save
from onnx import helper, numpy_helper
from programs import EXTERNAL, command, contents

import bnfold
from bnfold.files.atomic import replacing
from bnfold.files.load import load
from bnfold.files.save import drafting


def test_external_data_stays_external_and_a_second_run_adds_no_file(tmp_path, external):
    before, target = contents(tmp_path), tmp_path / "out" / "folded.onnx"
    for _ in range(2):
        assert not bnfold.fold(external, target).notes
        assert set(contents(target.parent)) == {"folded.onnx", "folded.onnx.data"}
        assert error(external, target) < 2e-5
    assert contents(tmp_path) == before | {"out": False}
    assert error(external, bnfold.fold(external).model) < 2e-5


def test_a_copy_of_an_earlier_output_keeps_its_weights(tmp_path, external):
    target = tmp_path / "folded.onnx"
    bnfold.fold(external, target)
    backup = shutil.copy(target, tmp_path / "backup.onnx")
    retrained = save(build(conv_bn, seed=1), tmp_path / "new.onnx", **EXTERNAL | {"location": "new.bin"})
    (note,) = bnfold.fold(retrained, target).notes
    assert "folded.onnx.data" in note
    assert error(external, backup) < 2e-5 and error(retrained, target) < 2e-5


def test_external_data_in_a_function(tmp_path):
    g = Builder()
    table = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.ones((8, 6, 6, 6), np.float32)))
    body = [table, helper.make_node("Concat", ["a", "c"], ["b"], axis=0)]
    g.functions.append(helper.make_function("local", "F", ["a"], ["b"], body, [helper.make_opsetid("", g.opset)]))
    model = g.model(g.F(conv_bn(g), domain="local"))
    bnfold.fold(save(model, tmp_path / "m.onnx", convert_attribute=True, **EXTERNAL), tmp_path / "out" / "m.onnx")
    assert error(model, tmp_path / "out" / "m.onnx") < 2e-5


def test_folding_in_place(tmp_path, external):
    assert not bnfold.fold(external, external).kept
    assert error(build(conv_bn), external) < 2e-5
    with pytest.raises(bnfold.BadInput, match="overwrite the input"):
        bnfold.fold(external, tmp_path / "m.onnx.data")


def test_a_full_disk_loses_nothing(tmp_path, external):
    bnfold.fold(external, tmp_path / "m.folded.onnx")
    before = contents(tmp_path)
    result = command("fold", external, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
    assert result.returncode == 2 and "cannot write" in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_being_stopped_between_the_renames_loses_nothing(tmp_path, external, stop):
    target = tmp_path / "m.folded.onnx"
    bnfold.fold(save(build(conv_bn, seed=1), tmp_path / "earlier.onnx", **EXTERNAL | {"location": "e.bin"}), target)
    before = contents(tmp_path)
    at_last_rename = "event == 'os.rename' and str(args[1]).endswith('.onnx')"
    hook = f"lambda event, args: {at_last_rename} and signal.raise_signal({int(stop)})"
    as_in_a_shell = "import signal\nsignal.signal(2, signal.default_int_handler)\nsignal.signal(1, signal.SIG_DFL)"
    result = command("fold", external, prelude=f"{as_in_a_shell}\nimport sys\nsys.addaudithook({hook})")
    assert result.returncode in (130, -signal.SIGKILL) and "Traceback" not in result.stderr
    assert before.items() <= contents(tmp_path).items()
    assert stop == signal.SIGKILL or before == contents(tmp_path)


def test_two_runs_on_one_output_never_share_a_data_file_unless_it_is_the_same(tmp_path, external):
    target = tmp_path / "out.onnx"
    other = save(build(conv_bn, seed=1), tmp_path / "other.onnx", **EXTERNAL | {"location": "other.bin"})
    with drafting(target) as first, drafting(target) as twin, drafting(target) as rival:
        for draft, source in ((first, external), (twin, external), (rival, other)):
            draft.write(load(source).model, external=True)
        first.publish(), twin.publish()
        with pytest.raises(bnfold.BadInput, match="another run"):
            rival.publish()
    assert error(external, target) == 0


@pytest.mark.parametrize("destination", ["v1.onnx", "store/v1.onnx"])
def test_an_output_that_is_a_link_is_written_through(tmp_path, external, destination):
    (link := tmp_path / "current.onnx").symlink_to(destination)
    for _ in range(2):
        assert bnfold.fold(external, link).output == link
    assert link.is_symlink() and len(list(tmp_path.rglob("*.data"))) == len(Path(destination).parts)
    assert error(external, link) < 2e-5 and error(external, tmp_path / destination) < 2e-5


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_no_output_is_an_input_under_another_name(tmp_path, external, link):
    link(alias := tmp_path / "alias.png", tmp_path / "weights.bin")
    with pytest.raises(bnfold.BadInput, match="overwrite the input"):
        bnfold.fold(external, alias)
    with pytest.raises(bnfold.BadInput, match="overwrite the input"):
        bnfold.bench(external, external, plot=alias)


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    (target := tmp_path / "plot.png").write_bytes(b"old")
    target.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), replacing(target) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"plot.png": b"old"}
    with replacing(target) as file:
        file.write(b"new")
    assert contents(tmp_path) == {"plot.png": b"new"} and target.stat().st_mode & 0o777 == 0o640


def test_weights_past_the_limit_of_protobuf_go_into_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("bnfold.limits.PROTOBUF_BYTES", 4000)
    model = build(lambda g: g.bn(g.dense(g.input("batch", 64), 64, 64), 64))
    with pytest.raises(bnfold.BadInput, match="give an output path"):
        bnfold.fold(model)
    with pytest.raises(bnfold.BadInput, match="external data"):
        bnfold.fold(save(model, tmp_path / "whole.onnx"))
    report = bnfold.fold(model, target := tmp_path / "out" / "m.onnx")
    sizes = {name: len(data) for name, data in contents(target.parent).items()}
    assert report.verification.equivalent and not report.kept and error(model, target) < 2e-5
    assert sizes["m.onnx"] < 4000 < sizes["m.onnx.data"] and report.after.bytes == sum(sizes.values())
    assert bnfold.fold(target, tmp_path / "again.onnx").verification.equivalent


def test_writing_large_weights_puts_no_warning_in_the_callers_log(tmp_path, caplog):
    model = build(lambda g: g.bn(g.dense(g.input(1, 128), 128, 128), 128))
    with caplog.at_level("WARNING"):
        bnfold.fold(model, tmp_path / "folded.onnx")
    assert not caplog.records
    assert error(model, tmp_path / "folded.onnx") < 2e-5
