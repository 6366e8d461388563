"""Run originals and bnfold's results in six runtimes. Exits with 1 if a float result fails where its original works."""

import argparse
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx

import bnfold
from benchmarks import zoo
from benchmarks.other_runtimes import in_mnn, in_ncnn, in_opencv, in_tract
from benchmarks.runtimes import Feed, Outputs, in_onnxruntime, in_openvino, inputs_of, race
from benchmarks.usage import print_table

RUNTIMES = {
    "onnxruntime": in_onnxruntime,
    "OpenVINO": in_openvino,
    "OpenCV": in_opencv,
    "MNN": in_mnn,
    "ncnn": in_ncnn,
    "tract": in_tract,
}
NAMES = ["mobileone_s0", "slimmed_mobilenetv2_100", "mobilenetv3_small_100", "levit_128s", "lraspp", *zoo.SHIPPED]

_FLOAT_SNR = 40  # dB against onnxruntime on the original, from which a float result counts as right
# An int8 model may lose so many dB against its own result in onnxruntime, or more if it stays far above --min-snr.
_INT8_LOSS, _AMPLE_SNR = 3, 25
_SAMPLES = 16
_MOST_SECONDS = 300


class Failure(NamedTuple):
    kind: str
    detail: str


def isolated(function: Callable, *arguments: object) -> object:
    """Call a function in a process of its own, since runtimes crash or hang on models that they do not support."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        try:
            return pool.submit(_silenced, function, *arguments).result()
        except BrokenProcessPool:
            return Failure("fails", "crashes or hangs")


def _silenced(function: Callable, *arguments: object) -> object:
    signal.alarm(_MOST_SECONDS)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    try:
        return function(*arguments)
    except Exception as error:  # each runtime has errors of its own, and any of them is a finding
        return Failure("fails", " ".join(str(error).split())[:300])


def _snr(runtime: str, path: Path, feed: Feed, wanted: Outputs) -> float:
    """The signal-to-noise ratio of the worst output, in dB."""
    ratios = []
    for truth, result in zip(wanted, RUNTIMES[runtime](path, feed)(), strict=True):
        truth = np.asarray(truth, np.float64)
        signal_power = max(np.mean(truth**2), 1e-6)  # a detector's scores on noise are little more than rounding
        noise_power = max(np.mean((truth - np.reshape(result, truth.shape)) ** 2), 1e-30)
        ratios.append(10 * np.log10(signal_power / noise_power))
    return float(np.min(ratios))


def _speedups(runtime: str, paths: list[Path], feed: Feed) -> list[float]:
    return race([partial(RUNTIMES[runtime], path, feed) for path in paths])[1]


def noise(path: Path, shape: tuple[int, ...] | None, seed: int = 0) -> Feed:
    """`shape` is the first input's. Any other dynamic dimension is 1."""
    feed, rng = {}, np.random.default_rng(seed)
    for value in inputs_of(path):
        declared = value.type.tensor_type
        size = shape if shape and not feed else [max(dim.dim_value, 1) for dim in declared.shape.dim]
        feed[value.name] = rng.standard_normal(size).astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    return feed


def versions_of(source: Path, feed: Feed, folder: Path, options: dict, with_int8: bool) -> dict[str, Path]:
    paths = {"original": Path(shutil.copyfile(source, folder / "original.onnx"))}
    paths["float"] = bnfold.fold(source, folder / "float.onnx", **options).output
    if with_int8:
        samples = [noise(source, next(iter(feed.values())).shape, seed) for seed in range(_SAMPLES)]
        np.savez(data := folder / "data.npz", **{name: np.concatenate([x[name] for x in samples]) for name in feed})
        try:
            paths["int8"] = bnfold.quantize(source, folder / "int8.onnx", data=data).output
        except bnfold.BnfoldError as error:
            print(f"{source.stem} is not quantized: {error}", file=sys.stderr)
    return paths


def measure(runtime: str, paths: dict[str, Path], feed: Feed) -> dict[str, Failure | float | None]:
    """For each version: how it fails, or else its speed-up, which is None without a working original."""
    wanted = in_onnxruntime(paths["original"], feed, optimize=False)()
    findings = {}
    for version, path in paths.items():
        least = _FLOAT_SNR
        if version == "int8":
            least = min(_snr("onnxruntime", path, feed, wanted) - _INT8_LOSS, _AMPLE_SNR)
        snr = isolated(_snr, runtime, path, feed, wanted)
        if isinstance(snr, Failure):
            findings[version] = snr
        else:
            findings[version] = None if snr >= least else Failure("wrong", f"{snr:.0f} dB, for {least:.0f} needed")
    right = [version for version, failure in findings.items() if failure is None]
    if "original" in right and len(right) > 1:
        speedups = isolated(_speedups, runtime, [paths[version] for version in right], feed)
        for index, version in enumerate(right[1:]):
            findings[version] = speedups if isinstance(speedups, Failure) else speedups[index]
    return findings


def _cell(findings: dict[str, Failure | float | None]) -> str:
    def text(finding: Failure | float | None) -> str:
        return finding.kind if isinstance(finding, Failure) else "right" if finding is None else f"{finding:.2f}"

    results = " / ".join(text(finding) for version, finding in findings.items() if version != "original")
    return f"{results}*" if findings["original"] else results


def _source_and_feed(argument: str, folder: Path) -> tuple[Path, Feed]:
    model, _, given = argument.partition("=")
    source = Path(model) if model.endswith(".onnx") else zoo.build(model, folder)
    if given.endswith(".npz"):
        return source, dict(np.load(given))
    usual = zoo.SHIPPED[model][1] if model in zoo.SHIPPED else None
    return source, noise(source, tuple(map(int, given.split(","))) if given else usual)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.portability", description=__doc__)
    models = "of the zoo, or FILE.onnx, FILE.onnx=1,3,48,192 or FILE.onnx=INPUTS.npz"
    parser.add_argument("models", nargs="*", default=NAMES, help=models)
    parser.add_argument("--zoo", type=Path, default=Path("build/zoo"), help="where the exported models are kept")
    parser.add_argument("--runtime", action="append", choices=RUNTIMES, help="only this one; repeatable")
    parser.add_argument("--opset", type=int, help="fold models of an earlier opset to this one")
    parser.add_argument("--skip", action="append", default=[], metavar="PASS", help="as for bnfold fold")
    parser.add_argument("--no-int8", action="store_true")
    arguments = parser.parse_args()
    runtimes, rows, broken = arguments.runtime or list(RUNTIMES), [], []
    for argument in arguments.models:
        source, feed = _source_and_feed(argument, arguments.zoo)
        options = {"skip": arguments.skip} if arguments.skip else {}
        if arguments.opset:
            opsets = onnx.load(source, load_external_data=False).opset_import
            options["opset"] = max(arguments.opset, *(entry.version for entry in opsets if not entry.domain))
        rows.append([source.stem])
        with TemporaryDirectory() as folder:
            paths = versions_of(source, feed, Path(folder), options, not arguments.no_int8)
            for runtime in runtimes:
                findings = measure(runtime, paths, feed)
                rows[-1].append(_cell(findings))
                failures = {version: each for version, each in findings.items() if isinstance(each, Failure)}
                for version, failure in failures.items():
                    print(f"{source.stem}, {version}, {runtime}: {failure.detail}", file=sys.stderr)
                if "float" in failures and "original" not in failures:
                    broken.append(f"{source.stem} in {runtime}")
    print_table(["model", *runtimes], rows)
    print("Speed-ups over the original, as float / int8. A star means that the original fails or is wrong there.")
    if broken:
        print(f"Broken by folding: {', '.join(broken)}")
    return 1 if broken else 0


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["benchmarks.other_runtimes"])  # so that each process starts quickly
    sys.exit(main())
