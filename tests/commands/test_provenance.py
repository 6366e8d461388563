"""A report names the version and the SHA-256 of each model, so that a deployed file can be traced to its check."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoints import saved, sequential
from programs import EXTERNAL

import bnfold
from bnfold import BadInput, CheckFailed


def digests(*paths):
    return [{"path": str(path), "sha256": hashlib.sha256(Path(path).read_bytes()).hexdigest()} for path in paths]


def test_fold_names_the_source_that_it_replaces(cli, model):
    before = digests(model)
    report = cli("fold", model, "-o", model, "--json").report
    assert (report["version"], report["read"], report["written"]) == (version("bnfold"), before, digests(model))
    assert before != digests(model) and "version" not in report["verification"]


def test_external_data_is_covered(cli, external, tmp_path):
    model = onnx.load(external)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1000, np.float32), "large"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("large", onnx.TensorProto.FLOAT, [1000]))
    (tmp_path / "weights.bin").unlink()
    onnx.save(model, external, **EXTERNAL)
    report = cli("fold", external, "-o", "out.onnx", "--json").report
    assert report["read"] == digests(external, tmp_path / "weights.bin")
    assert report["written"] == digests("out.onnx", "out.onnx.data")


def test_verify_inspect_and_batches(cli, model, external):
    folded = bnfold.fold(model, model.with_name("folded.onnx")).output
    assert cli("verify", model, folded, "--json").report["read"] == digests(model, folded)
    assert cli("inspect", model, "--json").report["read"] == digests(model)
    batch = cli("fold", model, "-o", "all/", "--json").report
    assert batch["written"] == batch["models"][0]["report"]["written"] == digests("all/model.folded.onnx")


def test_a_failed_speed_gate_writes_nothing_and_names_what_it_read(cli, model):
    result = cli("fold", model, "--min-speedup", 50, "--json")
    assert (result.exit_code, list(model.parent.iterdir())) == (1, [model])
    assert (result.report["read"], result.report["written"], result.report["output"]) == (digests(model), [], None)
    assert result.report["bench"]["optimiser_on"]["speedup"] < 50
    with pytest.raises(CheckFailed) as failure:
        bnfold.bench(model, model, min_speedup=50)
    assert json.loads(failure.value.report.to_json())["read"] == digests(model, model)


def test_a_speed_gate_that_passes(model, tmp_path):
    assert bnfold.fold(model, tmp_path / "fast.onnx", min_speedup=0.01).output.exists()
    with pytest.raises(BadInput, match="above 0"):
        bnfold.fold(model, min_speedup=0)


def test_export_and_recalibrate(tmp_path):
    checkpoint = saved(sequential(), tmp_path)
    for report in (
        bnfold.export(checkpoint, tmp_path / "model.onnx", fold=True),
        bnfold.recalibrate(checkpoint, np.random.default_rng(0).random((4, 3, 8, 8)), tmp_path / "new.pt"),
    ):
        fields = json.loads(report.to_json())
        assert (fields["read"], fields["written"]) == (digests(checkpoint), digests(report.output))
        assert "bnfold-" not in report.to_json()  # no scratch file


def test_to_json_is_what_the_command_prints(cli, model):
    printed = cli("inspect", model, "--json").report
    assert printed == {"exit_status": 0, "error": None} | json.loads(bnfold.inspect(model).to_json())
    (in_memory,) = bnfold.inspect(onnx.load(model)).read
    assert (in_memory.path, in_memory.sha256) == (None, printed["read"][0]["sha256"])


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: (array,)])
def test_inputs_may_be_a_bare_array(model, wrap):
    ((name, shape),) = bnfold.fold(model).verification.input_shapes[0].items()
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert bnfold.fold(model, inputs=wrap(array)).verification == bnfold.fold(model, inputs={name: array}).verification
    with pytest.raises(BadInput, match="inputs takes"):
        bnfold.fold(model, inputs=wrap(3))
