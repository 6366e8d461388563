"""Writing a model, and the file of weights that a large one has beside it."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from bnfold.errors import BadInput
from bnfold.files.atomic import flush_before_replacing, real, scratch_beside
from bnfold.files.encode import fits_in_one_file, in_pieces, raw_data
from bnfold.files.hashing import Hashing, chunks_of, write_and_hash
from bnfold.files.load import ModelFile
from bnfold.reports import Digest

_SMALLEST_EXTERNAL_BYTES = 1024


class Draft:
    """A model in a scratch folder, where it can be written and checked many times before it replaces `target`.

    An existing data file is never replaced or deleted: that could not be atomic together with the model's own file,
    and a copy of the old model may still use it.
    """

    def __init__(self, target: Path, scratch: Path) -> None:
        self.target, self._real = target, real(target)
        self._model = scratch / self._real.name
        self._data: Path | None = None
        self._hashings: list[Hashing] = []
        # Runtimes look for weights beside the path that they are given, so a link in another folder needs a copy.
        self._folders = list(dict.fromkeys([real(target.parent), self._real.parent]))

    def write(self, model: ir.Model, extras: onnx.ModelProto | None = None, external: bool = False) -> ModelFile:
        """Write the model, as one file unless `external` is set or its weights need more."""
        if self._data:
            self._hashings[-1].join()  # it has the file open
            self._data.unlink()
        self._data = None if fits_in_one_file(model) and not external else self._write_data(model)
        pieces = in_pieces(model, extras, self._data and Path(self._data.name))
        with self._model.open("wb") as file:
            self._hashings = [write_and_hash(file, map(raw_data, pieces), self.target)]
        if self._data:
            self._hashings.append(Hashing(self.target.with_name(self._data.name), chunks_of(self._data)))
        return ModelFile(str(self.target), self._model, frozenset([self._data] if self._data else []))

    def digests(self) -> tuple[Digest, ...]:
        """Of the files that were written last, under the names that `publish` gives them."""
        return tuple(hashing.digest() for hashing in self._hashings)

    def publish(self) -> tuple[str, ...]:
        """Move the model into place. Returns notes on the data files that an earlier output has left."""
        flush_before_replacing(self._model, self._real)
        self.digests()  # hashing must be done with the data file before that moves
        created: list[Path] = []
        try:
            if self._data:
                self._publish_data(self._data, created)
            self._model.replace(self._real)
        finally:
            if self._model.exists():
                for path in created:
                    path.unlink()
        earlier = takewhile(os.path.lexists, map(self._real.with_name, self._data_names()))
        unused = [path for path in earlier if not self._data or path.name != self._data.name]
        return tuple(f"this model does not use {path}; delete it if no copy of an earlier one does" for path in unused)

    def _data_names(self) -> Iterator[str]:
        return (f"{self._real.name}{f'.{number}' if number else ''}.data" for number in count())

    def _write_data(self, model: ir.Model) -> Path | None:
        """Write the weights. They get the first name that is free or has the same content, so a rerun adds no file."""
        data = self._model.with_name(self._first_name(lambda path: not os.path.lexists(path)))
        _move_weights_out(model, data)
        if not data.exists():
            return None
        filecmp.clear_cache()
        name = self._first_name(lambda path: not os.path.lexists(path) or _is_copy(path, data))
        return data.rename(data.with_name(name))

    def _first_name(self, suits: Callable[[Path], bool]) -> str:
        return next(name for name in self._data_names() if all(suits(folder / name) for folder in self._folders))

    def _publish_data(self, data: Path, created: list[Path]) -> None:
        for path in (folder / data.name for folder in self._folders):
            if _is_copy(path, data):
                continue
            try:
                path.touch(exist_ok=False)  # of two runs, only one can create it
            except FileExistsError:
                raise BadInput(f"cannot write {self.target}: another run has written {path} meanwhile") from None
            created.append(path)
            place = shutil.move if path.parent == self._real.parent else shutil.copyfile
            place(data, path)
            flush_before_replacing(path, self._real)


def _is_copy(path: Path, original: Path) -> bool:
    return path.is_file() and not path.is_symlink() and filecmp.cmp(path, original, shallow=False)


class _CheckedTensor(ir.LazyTensor):
    """A tensor that raises on a full disk. onnx-ir would use numpy's `tofile`, which can truncate in silence."""

    def tofile(self, file: Any) -> None:
        file.write(raw_data(self))


def _move_weights_out(model: ir.Model, path: Path) -> None:
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.Tensor | ir.LazyTensor):
            value.const_value = _CheckedTensor(
                partial(lambda t: t, tensor), tensor.dtype, tensor.shape, name=value.name
            )
    ir.external_data.unload_from_model(model, path.parent, path.name, size_threshold_bytes=_SMALLEST_EXTERNAL_BYTES)


@contextmanager
def drafting(target: Path) -> Iterator[Draft]:
    """A draft in a scratch folder beside `target`, which is gone afterwards whatever happens."""
    with scratch_beside(target) as scratch:
        yield Draft(target, scratch)
