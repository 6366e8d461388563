"""Writing a model so that a failure at any point leaves every existing file whole."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from bnfold.files.atomic import flush_before_replacing, real, scratch_beside
from bnfold.files.encode import MOST_INLINE_BYTES, in_pieces, raw_data, weight_bytes
from bnfold.files.load import ModelFile

_SMALLEST_EXTERNAL_BYTES = 1024


class Draft:
    """A model on its way to `target`. It can be written and checked many times before it takes that name.

    No data file is ever replaced or deleted: two renames are not atomic, and a copy of a model may still use it.
    """

    def __init__(self, target: Path, scratch: Path) -> None:
        self.target, self._scratch = target, scratch
        self._earlier_data = list(takewhile(os.path.lexists, map(self._data_file, count())))
        self._fresh_name = self._data_file(len(self._earlier_data)).name
        self._data: Path | None = None

    def _data_file(self, number: int) -> Path:
        return self.target.with_name(f"{self.target.name}{f'.{number}' if number else ''}.data")

    def write(self, model: ir.Model, extras: onnx.ModelProto | None = None, external: bool = False) -> ModelFile:
        """Write the model, as one file unless `external` is set or its weights need more."""
        if self._data:
            self._data.unlink()
        self._data = self._write_data(model) if external or weight_bytes(model) > MOST_INLINE_BYTES else None
        pieces, path = in_pieces(model, extras, self._data and Path(self._data.name)), self._scratch / self.target.name
        with path.open("wb") as file:
            file.writelines(piece if isinstance(piece, bytes) else raw_data(piece) for piece in pieces)
        return ModelFile(str(self.target), path, frozenset([self._data.resolve()] if self._data else []))

    def _write_data(self, model: ir.Model) -> Path | None:
        """A second run gives the same weights, and then goes on using the file that holds them."""
        _move_weights_out(model, path := self._scratch / self._fresh_name)
        if not path.exists():
            return None
        filecmp.clear_cache()
        same = (
            old
            for old in self._earlier_data
            if old.is_file() and not old.is_symlink() and filecmp.cmp(old, path, shallow=False)
        )
        return path.rename(self._scratch / next(same, path).name)

    def publish(self) -> tuple[str, ...]:
        """Move the model into place. Returns notes on the data files that an earlier output has left."""
        model_path = self._scratch / self.target.name
        new_data = self._data if self._data and self._data.name == self._fresh_name else None
        for path in filter(None, (new_data, model_path)):
            flush_before_replacing(path, self.target)
        try:
            if new_data:
                new_data.replace(self.target.with_name(new_data.name))
            model_path.replace(self.target)
        finally:
            if new_data and model_path.exists() and not new_data.exists():
                self.target.with_name(new_data.name).unlink()
        unused = [path for path in self._earlier_data if not self._data or path.name != self._data.name]
        return tuple(f"this model does not use {path}; delete it if no copy of an earlier one does" for path in unused)


class _CheckedTensor(ir.LazyTensor):
    """onnx-ir writes with numpy's `tofile`, which says nothing when the end of an array does not fit on the disk."""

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
        yield Draft(real(target), scratch)
