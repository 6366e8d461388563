"""The user's data as a stream of checked feeds, which is read once."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL.Image import Image

from bnfold.algebra.affine import Array
from bnfold.check.runtime import Feeds
from bnfold.check.user_inputs import Input, bind, read_arrays
from bnfold.data.arrays import open_arrays
from bnfold.data.batches import file_batches, inputs_among, locate
from bnfold.data.images import Layout, PixelScale, is_photo, pixels_of, read_photo, visible_files
from bnfold.errors import BadInput, blaming
from bnfold.text import listing

DataLike = str | os.PathLike[str] | Array | Iterable[Any] | Callable[[], Any]

_log = logging.getLogger("bnfold")

_ROWS_AT_ONCE = 16
_USAGE = "--data takes an .npy or .npz file, a folder of such files or of images, or file.py:function"
_SCALE_ADVICE = (
    "say how pixels from 0 to 255 become its input, as in --image-mean 0 --image-std 255, or for most ImageNet models"
    " --image-mean 123.675,116.28,103.53 --image-std 58.395,57.12,57.375"
)


class Samples:
    """Each feed holds one sample, or as many as the model's batch size demands."""

    def __init__(
        self, data: DataLike, inputs: Mapping[str, Input], limit: int | None, pixels: PixelScale | None
    ) -> None:
        if limit is not None and limit < 1:
            raise BadInput(f"--samples must be 1 or more, not {limit}")
        if not inputs:
            raise BadInput("the model has no inputs to calibrate with")
        self.name = str(data) if isinstance(data, str | os.PathLike) else "the data"
        self.notes: list[str] = []
        self._data, self._inputs, self._limit, self._pixels = data, inputs, limit, pixels
        self._total: int | None = None
        sizes = {spec.dims[0] if spec.dims else None for spec in inputs.values()}
        self.batch_size = size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else 1

    def __iter__(self) -> Iterator[Feeds]:
        waiting: list[Feeds] = []
        for index, sample in enumerate(islice(self._samples(), self._limit)):
            waiting.append({name: self._converted(name, array, index) for name, array in sample.items()})
            if sum(len(np.atleast_1d(next(iter(each.values())))) for each in waiting) >= self.batch_size:
                yield self._joined(waiting)
                waiting = []
            total = self._total and min(self._total, self._limit or self._total)
            message = "calibrating" if total else f"calibrating, {index + 1} samples so far"
            _log.info(message, extra={"done": index + 1, "total": total})

    def _samples(self) -> Iterator[Feeds]:
        with blaming(f"cannot read {self.name}"):
            for batch in self._batches():
                named = inputs_among(batch, list(self._inputs))
                yield from self._split({name: self._as_array(name, values) for name, values in named.items()})

    def _batches(self) -> Iterable[Any]:
        source: Any = self._data
        if isinstance(source, str | os.PathLike):
            if Path(source).expanduser().is_dir():
                return self._folder(Path(source).expanduser())
            source = locate(source, _USAGE)
        if isinstance(source, Path):
            return self._file(source)
        source = source() if callable(source) else source
        if isinstance(source, Mapping | tuple) or hasattr(source, "shape"):  # it is one batch
            return [source]
        if not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise BadInput(f"{self.name} gives {type(source).__name__}, and not an array or batches of them")
        return cast(Iterable[Any], source)

    def _file(self, path: Path) -> Iterable[Feeds]:
        select = partial(inputs_among, required=list(self._inputs))
        with open_arrays(path) as stored:
            shapes = {name: array.shape for name, array in select(stored).items()}
        if len({shape[:1] for shape in shapes.values()}) > 1:
            raise ValueError(f"its arrays must each have one row for each sample, and have the shapes {shapes}")
        for name, shape in shapes.items():
            dims = self._inputs[name].dims or ()
            if len(shape) < len(dims):
                wanted = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in dims[1:])
                raise ValueError(f"it has the shape {list(shape)}, and '{name}' needs [samples, {wanted}]")
        self._total = sum(next(iter(shapes.values()))[:1])
        return file_batches(path, _ROWS_AT_ONCE, select)

    def _folder(self, folder: Path) -> Iterator[Any]:
        """Its photos, or if it has none its .npy and .npz files, each with one sample or one batch."""
        files = visible_files(folder)
        photos = list(filter(is_photo, files))
        chosen = photos or [path for path in files if path.suffix.lower() in (".npy", ".npz")]
        if not chosen:
            found = f": it has {listing([path.name for path in files], 3)}" if files else ""
            raise BadInput(f"{folder} has no images, and no .npy or .npz files{found}")
        if strays := sorted(set(files).difference(chosen)):
            kind = "images" if photos else "arrays"
            self.notes.append(f"skipped files that are not {kind}: {listing([path.name for path in strays], 3)}")
        if self._limit and self._limit < len(chosen):  # folders are often sorted by class, so take some from all over
            chosen = [chosen[index * len(chosen) // self._limit] for index in range(self._limit)]
        return self._photos(chosen) if photos else map(read_arrays, chosen)

    def _photos(self, paths: list[Path]) -> Iterator[Array]:
        if len(self._inputs) != 1:
            raise BadInput(f"photos can feed one input, and the model has {listing(list(self._inputs))}")
        ((name, spec),) = self._inputs.items()
        layout, self._total = Layout.of(name, spec.dims), len(paths)
        if self._pixels is None and spec.dtype != np.uint8:
            raise BadInput(f"the model does not tell how to scale photos: {_SCALE_ADVICE}")
        if not (layout.height and layout.width):
            self.notes.append("the model takes any size, so photos kept their proportions; --input-shape sets one")
        for path in paths:
            with blaming(f"cannot read {path}"):
                pixels = read_photo(path, layout)
            yield pixels[None]

    def _as_array(self, name: str, values: Any) -> Array:
        if isinstance(values, Image | str | os.PathLike):
            layout = Layout.of(name, self._inputs[name].dims)
            return (pixels_of(values, layout) if isinstance(values, Image) else read_photo(Path(values), layout))[None]
        # A PyTorch tensor is known by its methods, so that torch need not be imported.
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)

    def _split(self, batch: Feeds) -> Iterator[Feeds]:
        """The samples of a batch, each with the rank that the model takes.

        Arrays of that rank have their samples along the batch axis. With one axis less they are a single sample, and
        with one more they are a stack of whole feeds. A scalar holds for every sample.
        """
        extra = {name: array.ndim - self._rank(name, array) for name, array in batch.items()}
        lengths = {len(array) for array in batch.values() if array.ndim}
        if set(extra.values()) == {-1}:
            yield {name: array[None] for name, array in batch.items()}
        elif len(lengths) != 1:  # the inputs share no batch axis, so this is one feed
            yield batch
        else:
            for row in range(lengths.pop()):
                rows = {name: row if extra[name] == 1 else slice(row, row + 1) for name in batch}
                yield {name: array[rows[name], ...] if array.ndim else array for name, array in batch.items()}

    def _rank(self, name: str, array: Array) -> int:
        dims = self._inputs[name].dims
        return array.ndim if dims is None else len(dims)

    def _converted(self, name: str, array: Array, index: int) -> Array:
        """The array in the input's type. It is always copied, as a loader may fill the same buffer again."""
        spec = self._inputs[name]
        if array.dtype.kind not in "biuf":
            raise BadInput(f"{self.name} has {array.dtype} for '{name}', and not numbers")
        is_pixels = array.dtype == np.uint8 and array.ndim == 4
        if self._pixels and not is_pixels:
            raise BadInput(f"the --image- options are for photos and uint8 images, and {self.name} holds {array.dtype}")
        if self._pixels:
            layout = Layout.of(name, spec.dims)
            array = layout.arranged(array)
            self._check_shape(name, (self.batch_size, *array.shape[1:]))
            array = self._pixels.apply(array, layout)
        elif is_pixels and spec.dtype.kind == "f":
            raise BadInput(f"{self.name} holds uint8 pixels, and the model takes {spec.dtype}: {_SCALE_ADVICE}")
        with np.errstate(all="ignore"):
            converted = np.array(array, spec.dtype, order="C")
        if not (np.isfinite(array).all() and np.isfinite(converted).all()):
            raise BadInput(f"sample {index} of {self.name} has NaN or infinite values for '{name}'")
        if spec.dtype.kind != "f" and (converted != array).any():
            raise BadInput(f"sample {index} of {self.name} has values that '{name}' cannot take, as it is {spec.dtype}")
        return converted

    def _joined(self, samples: list[Feeds]) -> Feeds:
        if len({tuple(array.shape for array in sample.values()) for sample in samples}) > 1:
            raise BadInput(f"the samples of {self.name} differ in shape, so they make no batch of {self.batch_size}")
        feeds = samples[0]
        if len(samples) > 1:
            feeds = {name: np.concatenate([each[name] for each in samples]) for name in feeds}
        for name, array in feeds.items():
            self._check_shape(name, array.shape)
        return feeds

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        try:
            bind(name, self._inputs[name], shape, {})
        except BadInput as failure:
            raise BadInput(f"cannot use {self.name}: {failure}") from None
