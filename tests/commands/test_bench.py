"""Timing: the statistics on known numbers, and accelerators as far as they can be imitated on a CPU."""

from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from graphs import build, conv_bn, ort, save

import bnfold
from bnfold.check.runtime import Runtime
from bnfold.commands.timing import race, runner
from bnfold.commands.timing.providers import CPU, Provider, ProviderRuntime
from bnfold.commands.timing.race import summarize
from bnfold.files.load import load


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("bnfold.commands.timing.race._BLOCK_SECONDS", 0.01)
    monkeypatch.setattr("bnfold.commands.timing.race._WARM_UP_SECONDS", 0.001)


def test_bench_reports_both_settings_and_plots_any_name(cli, model, tmp_path):
    other = save(build(conv_bn), tmp_path / "_$\\frac$.onnx")
    report = cli("bench", model, other, "--threads", 2, "--provider", "CPU", "--plot", "p.svg", "--json").report
    assert (report["threads"], report["provider"]) == (2, "CPUExecutionProvider")
    for timing in (report["optimiser_on"], report["optimiser_off"]):
        assert 0 < timing["before"]["median_ms"] <= timing["before"]["p95_ms"]
        assert timing["interval"][0] <= timing["speedup"] <= timing["interval"][1]
    assert "_$\\frac$.onnx" in (tmp_path / "p.svg").read_text()
    assert "Optimizer" in cli("fold", model, "--bench").stdout


def timings(speedup, noise):
    rng = np.random.default_rng(0)
    return [np.exp(rng.normal(0, noise, (50, 2))) * [speedup, 1] for _ in range(5)]


@pytest.mark.parametrize(
    ("speedup", "verdict"),
    [(2, "faster"), (0.8, "slower"), (1, "no measurable difference"), (1.01, "no measurable difference")],
)
def test_verdicts_on_known_timings(speedup, verdict):
    timing = summarize(timings(speedup, noise=0.05))
    assert timing.verdict == verdict and timing.interval[0] < speedup < timing.interval[1]


@pytest.mark.parametrize(("speedup", "minimum", "status"), [(0.99, 1.0, 0), (0.8, 1.0, 1), (2, 1.5, 0), (2, 3, 1)])
def test_the_gate_trips_on_a_shortfall_and_not_on_noise(cli, model, monkeypatch, speedup, minimum, status):
    monkeypatch.setattr("bnfold.commands.bench.race", lambda *_: summarize(timings(speedup, noise=0.05)))
    assert cli("bench", model, model, "--min-speedup", minimum).exit_code == status


def scripted_blocks(monkeypatch, speedup, noise):
    """Each block is off by its own `noise`. Returns the blocks that were timed."""
    rng, blocks = np.random.default_rng(0), []

    def time_block(runners):
        is_swapped = "other" in runners[0].session.name
        blocks.append(np.tile([speedup * np.exp(rng.normal(0, noise)), 1], (4, 1)))
        return blocks[-1][:, :: -1 if is_swapped else 1]

    monkeypatch.setattr("bnfold.commands.timing.race._time_block", time_block)
    return blocks


@pytest.mark.parametrize(("speedup", "status"), [(1.0, 0), (0.92, 1)])
def test_a_noisy_gate_measures_until_it_can_tell(cli, model, monkeypatch, tmp_path, speedup, status):
    blocks = scripted_blocks(monkeypatch, speedup, noise=0.15)
    other = save(build(conv_bn), tmp_path / "other.onnx")
    assert cli("bench", model, other, "--min-speedup", 1).exit_code == status
    assert len(blocks) > 10


def test_on_a_noisy_machine_equal_models_hardly_ever_fail_a_gate_by_chance(monkeypatch):
    rng, runner = np.random.default_rng(0), SimpleNamespace(session=None, on_device=False)
    monkeypatch.setattr(race, "_start", lambda *_: [runner, runner])
    monkeypatch.setattr(race, "nodes_by_provider", lambda _: {})
    monkeypatch.setattr(race, "_time_block", lambda _: np.exp(rng.normal(0, 0.06, (1, 2))))
    passed = 0
    for _ in range(400):
        with suppress(bnfold.CheckFailed):
            race.require_speedup(race.race([], ProviderRuntime(), min_speedup=1), 1, None)
            passed += 1
    assert passed >= 398


def test_a_gate_that_cannot_tell_does_not_pass(cli, model, monkeypatch, tmp_path):
    scripted_blocks(monkeypatch, 1.0, noise=1.0)
    monkeypatch.setattr("bnfold.commands.timing.race._GATE_SECONDS", 0)
    result = cli("bench", model, save(build(conv_bn), tmp_path / "other.onnx"), "--min-speedup", 1)
    assert result.exit_code == 3 and "too noisy" in result.stderr


def test_timing_stops_once_the_interval_decides(model, monkeypatch, tmp_path):
    blocks = scripted_blocks(monkeypatch, 2.0, noise=0.01)
    assert bnfold.bench(model, save(build(conv_bn), tmp_path / "other.onnx")).optimiser_on.verdict == "faster"
    assert len(blocks) == 2 * 3


def test_another_exporters_names(cli, model, tmp_path):
    save(onnx.compose.add_prefix(build(conv_bn), "their_"), tmp_path / "other.onnx")
    assert cli("bench", model, "other.onnx").exit_code == 1
    assert cli("bench", model, "other.onnx", "--by-position").exit_code == 0


def test_nodes_are_counted_by_provider(model):
    timing = bnfold.bench(model, bnfold.fold(model).model).optimiser_off
    assert (timing.before.nodes, timing.after.nodes, timing.after.on_device) == ({CPU: 3}, {CPU: 2}, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--provider-option", "fp16"], "KEY=VALUE"),
        (["--plugin", "absent"], "No module"),
        (["--plugin", "a.so"], "a.so"),
    ],
)
def test_bad_provider_settings(cli, model, arguments, message):
    result = cli("bench", model, model, *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_provider_that_does_not_start_is_not_timed_on_the_cpu(model, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", CPU])
    monkeypatch.setattr(Provider, "add_to", lambda *_: [CPU])
    with pytest.raises(bnfold.BadInput, match="could not start"):
        bnfold.bench(model, model, provider="cuda")


def test_cuda_stands_behind_tensorrt_on_the_same_device(monkeypatch):
    names = ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
    monkeypatch.setattr(ort, "get_available_providers", lambda: names)
    options = {"device_id": "1", "trt_fp16_enable": "1"}
    assert Provider(names[0], options).add_to(None) == [(names[0], options), (names[1], {"device_id": "1"})]


def test_two_wheels_in_one_folder_are_named_as_the_cause(model, monkeypatch):
    wheels = {"onnxruntime": ["onnxruntime-gpu", "onnxruntime"]}
    monkeypatch.setattr("importlib.metadata.packages_distributions", lambda: wheels)
    with pytest.raises(bnfold.BadInput, match=r"installed over each other.*pip install onnxruntime-gpu$"):
        bnfold.bench(model, model, provider="absent")


def test_on_a_device_the_outputs_stay_there_and_each_run_is_waited_for(monkeypatch):
    values, reads = [], []

    def copy_to(_memory, array):
        values.append(ort.OrtValue.ortvalue_from_numpy(np.zeros_like(array)))
        return values[0] if len(values) == 1 else SimpleNamespace(numpy=lambda: reads.append(None))

    monkeypatch.setattr(runner, "_is_device", lambda _: True)
    monkeypatch.setattr(runner, "_copy_to", copy_to)
    session = Runtime().open(load(build(lambda g: g.Neg(g.input(3)))).file)
    bound = runner.Runner(session, {"x0": np.float32([1, 2, 3])})
    reads.clear()
    bound.run()
    assert bound.on_device and values[0].numpy().tolist() == [-1, -2, -3] and len(reads) == 1
