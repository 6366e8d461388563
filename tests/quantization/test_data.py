"""Every form of the same samples gives the same file, and bad data gets a message that names the cause."""

import tracemalloc
from functools import cache

import numpy as np
import pytest
import torch
from graphs import build
from PIL import Image
from quantized import optimized, rows_for, small_net, snr

import bnfold

MODEL = build(small_net)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
ROWS = (PIXELS.transpose(0, 3, 1, 2).astype(np.float32) - 128) / 64
LABELS = np.arange(20)
SCALE = {"image_mean": 128, "image_std": 64}


@cache
def expected():
    return bnfold.quantize(MODEL, data=ROWS).model


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, save, *arrays, **named):
    save(name, *arrays, **named)
    return name


def folder_of_arrays():
    for index, row in enumerate(ROWS):
        np.save(f"{index:02}.npy", row)
    return "."


def function():
    np.save("rows.npy", ROWS)
    with open("loading.py", "w") as file:  # noqa: PTH123
        file.write("import numpy\ndef load():\n    yield from numpy.load('rows.npy')\n")
    return "loading.py:load"


def reused_buffer():
    buffer = np.empty_like(ROWS[0])
    for row in ROWS:
        buffer[:] = row
        yield buffer


FORMS = {
    "npy": lambda: saved("data.npy", np.save, ROWS),
    "float64 in Fortran order": lambda: saved("data.npy", np.save, np.asfortranarray(ROWS, np.float64)),
    "stacked batches of one": lambda: saved("data.npy", np.save, ROWS[:, None]),
    "npz with labels": lambda: saved("data.npz", np.savez_compressed, images=ROWS, labels=LABELS),
    "npz without names": lambda: saved("data.npz", np.savez, ROWS, LABELS),
    "folder of arrays": folder_of_arrays,
    "function": function,
    "list of feeds": lambda: [{"x0": row[None]} for row in ROWS],
    "reused buffer": reused_buffer,
    "each sample twice": lambda: ROWS.repeat(2, axis=0),
    "dataset": lambda: torch.utils.data.TensorDataset(torch.tensor(ROWS), torch.tensor(LABELS)),
    "loader": lambda: torch.utils.data.DataLoader(FORMS["dataset"](), batch_size=3),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_model(form):
    assert bnfold.quantize(MODEL, data=form()).model == expected()


@pytest.mark.parametrize(
    "data", [PIXELS, PIXELS.transpose(0, 3, 1, 2), [(Image.fromarray(each), 0) for each in PIXELS]], ids=type
)
def test_pixels_in_either_layout_are_scaled_as_told(data):
    assert bnfold.quantize(MODEL, data=data, **SCALE).model == expected()


def test_bgr_reverses_the_channels():
    assert bnfold.quantize(MODEL, data=PIXELS[..., ::-1], image_order="BGR", **SCALE).model == expected()


def test_a_folder_of_photos_with_strays_links_and_turned_photos(tmp_path):
    for folder in ("photos/a", "photos/.cache", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "photos/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/a/loop").symlink_to(tmp_path / "photos")
    upright = Image.Exif()
    upright[0x0112] = 6  # the photo is to be turned clockwise
    for index, pixels in enumerate(PIXELS):
        image, stem = Image.fromarray(pixels), f"photos/{'ab'[index // 10]}/é {index:02}"
        if index % 2:
            image.convert("RGBA").rotate(90).save(f"{stem}.PNG", exif=upright)
        else:
            image.save(f"{stem}.jpg", "BMP")
    image.save("photos/.cache/thumbnail.png")
    for stray in ("labels.txt", ".DS_Store"):
        (tmp_path / "photos" / stray).write_text("no photo")
    report = bnfold.quantize(MODEL, data="photos", **SCALE)
    assert report.model == expected() and "skipped files that are not images: labels.txt" in report.notes


def test_stray_files_never_reach_pillow(tmp_path, monkeypatch):
    """Once Ultralytics is imported, Image.open tries to install a plugin for any file that it does not know."""
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"{index:02}.png")
    (tmp_path / "labels.txt").write_text("no photo")
    opened, real = set(), Image.open
    monkeypatch.setattr(Image, "open", lambda path, **options: opened.add(path.suffix) or real(path, **options))
    assert bnfold.quantize(MODEL, data=".", **SCALE).model == expected() and opened == {".png"}


def test_photos_of_any_size_and_mode_fit_the_model():
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).resize((9 + index, 30)).convert(["L", "P", "CMYK"][index % 3]).save(f"{index}.tiff")
    assert bnfold.quantize(MODEL, data=[f"{index}.tiff" for index in range(20)], **SCALE).held_out_samples == 4
    report = bnfold.quantize(MODEL, data=".", samples=15, **SCALE)
    assert (report.calibration_samples, report.held_out_samples) == (12, 3)


def test_a_fixed_batch_size_is_filled():
    report = bnfold.quantize(build(lambda g: small_net(g, batch=4)), data=ROWS[:18])
    assert (report.calibration_samples, report.held_out_samples) == (12, 4)


def test_token_ids_beside_a_second_input():
    def recipe(g):
        embedded = g.Gather(g.normal(50, 64), g.input("batch", "tokens", dtype=np.int64))
        return g.MatMul(g.Add(embedded, g.input("batch", 1, 64)), g.normal(64, 64))

    rng, model = np.random.default_rng(0), build(recipe)
    feeds = [{"x0": rng.integers(0, 50, (1, 5 + n)), "x1": rng.normal(size=(1, 1, 64)).astype("f")} for n in range(21)]
    result = bnfold.quantize(model, data=feeds[1:]).model
    assert snr(*(optimized(each).run(None, feeds[0])[0] for each in (result, model))) > 25


def test_a_state_without_a_batch_axis_and_a_scalar():
    def recipe(g):
        y = g.dense(g.input(1, 64), 64, 64)
        return g.Mul(g.Add(y, g.input(2, 1, 64)), g.input())

    rng, model = np.random.default_rng(0), build(recipe)
    arrays = {"x0": rng.normal(size=(20, 64)), "x1": rng.normal(size=(20, 2, 1, 64))}
    shared, stacked = (bnfold.quantize(model, data=arrays | {"x2": gain}) for gain in (np.array(2), np.full(20, 2)))
    assert shared.model == stacked.model and shared.input_shapes == {"x0": (1, 64), "x1": (2, 1, 64), "x2": ()}


def with_nan():
    rows = ROWS.copy()
    rows[13, 0, 0, 0] = np.nan
    return rows


def cut_short():
    with open(saved("data.npy", np.save, ROWS), "r+b") as file:  # noqa: PTH123
        file.truncate(50_000)
    return "data.npy"


def damaged_photo():
    Image.fromarray(PIXELS[0]).save("a.png")
    with open("a.png", "r+b") as file:  # noqa: PTH123
        file.truncate(400)
    return "."


def failing():
    yield from ROWS[:5]
    raise OSError("the disk is gone")


BAD = {
    "sample 13 .* has NaN": (with_nan, {}),
    "is constant": (lambda: 0 * ROWS, {}),
    "too few samples: .* has 9 ": (lambda: ROWS[:9], {}),
    "too few samples: .* has 0 ": (list, {}),
    r"\[1, 3, 16, 8\] does not fit": (lambda: ROWS[..., :8], {}),
    r"needs \[samples, 3, 16, 16\]": (lambda: saved("data.npy", np.save, ROWS[0]), {}),
    "cut short": (cut_short, {}),
    "missing.npy is no file": (lambda: "missing.npy", {}),
    "has no images": (lambda: ".", SCALE),
    "cannot read a.png": (damaged_photo, SCALE),
    "does not tell how to scale photos": (damaged_photo, {}),
    "holds uint8 pixels": (lambda: PIXELS, {}),
    "options are for photos": (lambda: ROWS, SCALE),
    "did you mean --image-mean 127.5 --image-std 51": (lambda: PIXELS, {"image_mean": 0.5, "image_std": 0.2}),
    "--image-mean has 2 values": (lambda: PIXELS, {"image_mean": "1,2"}),
    "name the model's input": (lambda: {"a": ROWS, "b": ROWS}, {}),
    "gives NoneType": (lambda: lambda: None, {}),
    "the disk is gone": (failing, {}),
    "--samples must be 1 or more": (lambda: ROWS, {"samples": 0}),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_data_is_named_and_an_earlier_result_stays(cause, tmp_path_factory):
    make, options = BAD[cause]
    (target := tmp_path_factory.mktemp("out") / "int8.onnx").write_text("earlier")
    with pytest.raises(bnfold.BadInput, match=cause):
        bnfold.quantize(MODEL, target, data=make(), **options)
    assert target.read_text() == "earlier" and list(target.parent.iterdir()) == [target]


def test_memory_does_not_grow_with_the_samples_even_if_outputs_are_far_larger_than_inputs(monkeypatch):
    monkeypatch.setattr("bnfold.quantization.holdout._HELD_BYTES", 2**20)
    model = build(lambda g: g.Tile(g.dense(g.input("batch", 16), 16, 16), [1, 1024]))

    def peak(count):
        tracemalloc.start()
        bnfold.quantize(model, data=(rows_for(model, 1, seed) for seed in range(count)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1200) < 1.2 * peak(120)
