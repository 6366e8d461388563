"""Accuracy, speed and size of trained ImageNet classifiers in int8: by bnfold, onnxruntime's quantizer and NNCF."""

import argparse
import json
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import nncf
import numpy as np
import onnx
import onnxslim
from matplotlib import cbook
from onnxruntime import quantization
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

import bnfold
from benchmarks import zoo
from benchmarks.runtimes import RUNTIMES, compare
from benchmarks.usage import print_table

NAMES = """resnet18.a1_in1k resnet50.a1_in1k densenet121.ra_in1k mobilenetv2_100.ra_in1k mobilenetv3_small_100.lamb_in1k
    mobilenetv3_large_100.ra_in1k efficientnet_b0.ra_in1k mobilenetv4_conv_small.e2400_r224_in1k""".split()
SIZE, CROPS, STRIDE = 224, 600, 5  # one image in STRIDE calibrates, and the others judge
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


@dataclass
class Result:
    """Only int8 results are judged for accuracy."""

    model: str
    tool: str
    speedup: float
    openvino_speedup: float | None  # None if the file does not load there
    size: float  # as a share of the float file's
    seconds: float  # of CPU time, that the tool took
    points_lost: float | None = None  # of top-1 accuracy, if the photos are labeled
    agreement: float | None = None  # with the float model's top-1, in percent
    snr_db: float | None = None
    openvino_snr_db: float | None = None


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._feeds = ({"input": image[None]} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def _by_bnfold(source: Path, target: Path, images: np.ndarray) -> None:
    bnfold.quantize(source, target, data=images)


def _by_onnxruntime(source: Path, target: Path, images: np.ndarray) -> None:
    """With uint8 activations, and 7-bit weights per channel, which cannot saturate on a CPU without VNNI."""
    onnxslim.slim(str(source), str(slim := target.with_suffix(".slim.onnx")))
    settings = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(slim, target, _Reader(images), **settings)


def _by_nncf(source: Path, target: Path, images: np.ndarray) -> None:
    data = nncf.Dataset(images, lambda image: {"input": image[None]})
    onnx.save(nncf.quantize(onnxslim.slim(str(source)), data, subset_size=len(images)), target)


QUANTIZERS = {"bnfold": _by_bnfold, "onnxruntime": _by_onnxruntime, "NNCF": _by_nncf}
TOOLS: dict[str, Callable[[Path, Path, np.ndarray], object]] = {
    **QUANTIZERS,
    "bnfold fold": lambda source, target, _: bnfold.fold(source, target),
    "onnxslim": lambda source, target, _: onnxslim.slim(str(source), str(target)),
}


def _crops() -> list[Image.Image]:
    """Random squares of the three photos that come with scikit-learn and matplotlib."""
    portrait = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photos, rng, crops = [*map(Image.fromarray, load_sample_images().images), portrait], np.random.default_rng(0), []
    for photo in photos * (CROPS // len(photos)):
        side = rng.uniform(0.3, 1) * min(photo.size)
        left, top = (rng.uniform(0, length - side) for length in photo.size)
        crops.append(photo.resize((SIZE, SIZE), box=(left, top, left + side, top + side)))
    return crops


def _normalized(photo: Image.Image) -> np.ndarray:
    return ((np.asarray(ImageOps.fit(photo.convert("RGB"), (SIZE, SIZE)), np.float32) - MEAN) / STD).transpose(2, 0, 1)


def _logits(runtime: str, path: Path, images: np.ndarray) -> np.ndarray:
    feed, results = {"input": images[:1]}, []
    run = RUNTIMES[runtime](path, feed)
    for image in images:
        feed["input"] = image[None]
        results.append(run()[0])
    return np.concatenate(results)


def _decibels(got: np.ndarray, wanted: np.ndarray) -> float:
    return float(10 * np.log10(wanted.var() / np.square(got - wanted).mean()))


def measure(source: Path, calibration: np.ndarray, images: np.ndarray, labels: np.ndarray | None) -> list[Result]:
    wanted, results, seconds = _logits("on", source, images), [], {}
    with TemporaryDirectory() as scratch:
        paths = {tool: Path(scratch, f"{tool}.onnx") for tool in TOOLS}
        for tool, path in paths.items():
            start = time.process_time()
            TOOLS[tool](source, path, calibration)
            seconds[tool] = time.process_time() - start
        shape, loading = images[:1].shape, [tool for tool in TOOLS if _loads_in_openvino(paths[tool])]
        speedups = compare("on", shape, source, [*paths.values()])[1]
        in_openvino = dict(zip(loading, compare("OpenVINO", shape, source, [*map(paths.get, loading)])[1], strict=True))
        for (tool, path), speedup in zip(paths.items(), speedups, strict=True):
            size = path.stat().st_size / source.stat().st_size
            result = Result(source.stem.partition(".")[0], tool, speedup, in_openvino.get(tool), size, seconds[tool])
            results.append(result)
            if tool in QUANTIZERS:
                _judge(result, path, images, wanted, labels)
    return results


def _loads_in_openvino(path: Path) -> bool:
    """In a process of its own, since some int8 files crash it."""
    script = "import sys, openvino; openvino.Core().compile_model(sys.argv[1], 'CPU')"
    return not subprocess.run([sys.executable, "-c", script, path], capture_output=True).returncode


def _judge(result: Result, path: Path, images: np.ndarray, wanted: np.ndarray, labels: np.ndarray | None) -> None:
    got = _logits("on", path, images)
    result.snr_db = _decibels(got, wanted)
    if result.openvino_speedup:
        result.openvino_snr_db = _decibels(_logits("OpenVINO", path, images[::4]), wanted[::4])
    result.agreement = 100 * float(np.mean(got.argmax(1) == wanted.argmax(1)))
    if labels is not None:
        result.points_lost = 100 * float(np.mean(wanted.argmax(1) == labels) - np.mean(got.argmax(1) == labels))


_COLUMNS = {
    "model": ("model", "{}"),
    "tool": ("tool", "{}"),
    "points_lost": ("points lost", "{:.1f}"),
    "agreement": ("top-1 agrees", "{:.1f}%"),
    "snr_db": ("dB", "{:.1f}"),
    "speedup": ("speed-up", "{:.2f}x"),
    "openvino_snr_db": ("dB in OpenVINO", "{:.1f}"),
    "openvino_speedup": ("speed-up there", "{:.2f}x"),
    "size": ("size", "{:.0%}"),
    "seconds": ("CPU seconds", "{:.0f}"),
}


def print_results(results: list[Result]) -> None:
    rows = [asdict(each) for each in results]
    for tool in TOOLS:
        own = [row for row in rows if row["tool"] == tool]
        complete = (key for key in ("speedup", "openvino_speedup") if all(row[key] for row in own))
        means = {key: geometric_mean(row[key] for row in own) for key in complete}
        rows.append({"model": "geometric mean", "tool": tool, **means})
    cells = [
        ["" if row.get(key) is None else form.format(row[key]) for key, (_, form) in _COLUMNS.items()] for row in rows
    ]
    print_table([title for title, _ in _COLUMNS.values()], cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int8", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="trained models of timm's, for images of 224x224")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files; by default, crops of three sample photos")
    parser.add_argument("--labeled", action="store_true", help="each photo's name is its ImageNet class, as in 207.jpg")
    parser.add_argument("--split", type=int, choices=range(STRIDE), default=0, help="which fifth of them calibrates")
    parser.add_argument("--zoo", type=Path, default=Path("build/zoo"), help="where the exported models are kept")
    parser.add_argument("--json", type=Path, help="also write the results into this file")
    arguments = parser.parse_args()
    files = sorted(arguments.photos.glob("*.[jJ][pP]*[gG]")) if arguments.photos else []
    if (arguments.photos or arguments.labeled) and len(files) < 10 * STRIDE:
        parser.error(f"--photos needs a folder with {10 * STRIDE} JPEG files or more")
    logging.disable(logging.WARNING)
    images = np.array([_normalized(photo) for photo in (map(Image.open, files) if files else _crops())])
    calibrates = np.arange(len(images)) % STRIDE == arguments.split
    labels = np.array([int(path.stem) for path in files])[~calibrates] if arguments.labeled else None
    results: list[Result] = []
    for name in arguments.names:
        with redirect_stdout(sys.stderr):  # NNCF draws progress bars
            results += measure(zoo.build(name, arguments.zoo), images[calibrates], images[~calibrates], labels)
        if arguments.json:
            arguments.json.write_text(json.dumps([asdict(each) for each in results], indent=1))
    print_results(results)


if __name__ == "__main__":
    main()
