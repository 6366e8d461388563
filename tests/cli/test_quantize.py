"""`quantize` and `verify --min-snr` on the command line."""

import numpy as np
import pytest
from graphs import build, save
from quantized import least_snr, optimized, rows_for, small_net, snr

from bnfold.commands.timing.race import summarize

MODEL = build(small_net)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("bnfold.commands.timing.race._BLOCK_SECONDS", 0.01)
    save(MODEL, tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", rows_for(MODEL))


def test_quantize_reports_a_screenful_and_verify_agrees(cli, tmp_path):
    result = cli("quantize", "model.onnx", "--data", "data.npy")
    labels = [line[:12].strip() for line in result.stdout.splitlines()]
    assert result.exit_code == 0 and labels[:5] == ["SNR", "Samples", "Size", "Latency", "In int8"] and len(labels) < 12
    truth = least_snr(MODEL, tmp_path / "model.int8.onnx", rows_for(MODEL))
    verify = ["verify", "model.onnx", "model.int8.onnx", "--inputs", "data.npy", "--json", "--min-snr"]
    passed, failed = cli(*verify, truth - 0.1), cli(*verify, truth + 0.1)
    assert (passed.exit_code, failed.exit_code) == (0, 1) and "below --min-snr" in failed.report["reason"]


@pytest.mark.parametrize(
    ("after", "wording"), [(1, "2 ms -> 1 ms, 2.00x,"), (1.98, "2 ms -> 1.98 ms, no measurable difference,")]
)
def test_the_latency_line_gives_a_speed_up_only_if_it_is_measurable(cli, monkeypatch, after, wording):
    monkeypatch.setattr("bnfold.commands.quantize.race", lambda *_: summarize([np.array([[2.0, after]])] * 3))
    assert f"Latency     {wording}" in cli("quantize", "model.onnx", "--data", "data.npy").stdout


def test_json_has_it_all(cli, tmp_path):
    report = cli("quantize", "model.onnx", "--data", "data.npy", "--keep", "last", "-o", "out.onnx", "--json").report
    assert {"name": "last", "op_type": "Conv", "reason": "--keep asks for it"} in report["float_layers"]
    assert (report["calibration_samples"], report["held_out_samples"]) == (32, 8)
    assert report["bytes_after"] == (tmp_path / "out.onnx").stat().st_size
    truth = least_snr(MODEL, tmp_path / "out.onnx", rows_for(MODEL)[1::5])
    assert report["outputs"][0]["snr_db"] == pytest.approx(truth, abs=0.01)


@pytest.mark.parametrize(
    ("status", "flags"),
    [
        (1, "--min-snr 90"),
        (1, "--min-speedup 1000"),
        (2, "--min-snr nan"),
        (2, "-o data.npy"),
        (2, "--image-order bgr"),
    ],
)
def test_a_failure_writes_nothing(cli, tmp_path, status, flags):
    assert cli("quantize", "model.onnx", "--data", "data.npy", *flags.split()).exit_code == status
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npy", "model.onnx"]


def test_verify_does_not_let_boxes_hide_ruined_scores(cli, tmp_path):
    def detector(flip):
        def recipe(g):
            y = g.conv(g.input("batch", 3, 16, 16), ins=3, outs=4)
            return g.Concat(g.Mul(y, 500.0), g.Sigmoid(g.Mul(y, flip)), axis=1)

        return save(build(recipe), tmp_path / f"{flip}.onnx")

    models = detector(1.0), detector(-1.0)
    assert snr(*(optimized(each).run(None, {"x0": rows_for(MODEL)})[0] for each in models)) > 40
    result = cli("verify", *models, "--inputs", "data.npy", "--min-snr", 10)
    assert result.exit_code == 1 and "[:, 4:8]" in result.stdout


def test_verify_finds_no_evidence_in_zeros(cli, tmp_path):
    dead = save(build(lambda g: g.Mul(small_net(g), 0.0)), tmp_path / "dead.onnx")
    assert cli("verify", dead, dead, "--inputs", "data.npy", "--min-snr", 10).exit_code == 3
