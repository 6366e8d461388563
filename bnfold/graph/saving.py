"""Writing a model so that a failure at any point leaves every existing file whole."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir

from bnfold.errors import BadInput
from bnfold.graph.encoding import MOST_INLINE_BYTES, in_pieces, raw_data, weight_bytes
from bnfold.graph.loading import ModelFile, load

_SMALLEST_EXTERNAL_BYTES = 1024


class Draft:
    """A model on its way to `target`. It can be written and checked many times before it takes that name."""

    def __init__(self, target: Path, scratch: Path) -> None:
        self.target = target
        self._scratch, self._has_data = scratch, False
        names = (f"{target.name}{f'.{n}' if n else ''}.data" for n in count())
        # Two renames are not atomic, so the data never replaces a file that some model may be using.
        self._data_name = next(name for name in names if not os.path.lexists(target.with_name(name)))

    def write(self, model: ir.Model, extras: onnx.ModelProto | None = None, external: bool = False) -> ModelFile:
        """Write the model, as one file unless `external` is set or its weights need more."""
        data_path = self._scratch / self._data_name
        data_path.unlink(missing_ok=True)
        if external or weight_bytes(model) > MOST_INLINE_BYTES:
            _move_weights_out(model, data_path)
        self._has_data = data_path.exists()
        pieces, path = in_pieces(model, extras), self._scratch / self.target.name
        with path.open("wb") as file:
            file.writelines(piece if isinstance(piece, bytes) else raw_data(piece) for piece in pieces)
        data_files = frozenset([data_path.resolve()] if self._has_data else [])
        return ModelFile(str(self.target), path, data_files)

    def publish(self, spare: frozenset[Path] = frozenset()) -> None:
        """Move the model into place, then delete the replaced model's own data file unless it is in `spare`."""
        model_path, data_path = self._scratch / self.target.name, self._scratch / self._data_name
        superseded = self._data_of_target() - spare
        if self.target.exists():
            # There is something to lose, so the new bytes reach the disk before the old ones go.
            for path in self._scratch.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
                shutil.copymode(self.target, path)
        try:
            if self._has_data:
                data_path.replace(self.target.with_name(self._data_name))
            model_path.replace(self.target)
        finally:
            if model_path.exists() and self._has_data and not data_path.exists():
                self.target.with_name(self._data_name).unlink()
        for path in superseded:
            with suppress(OSError):
                path.unlink()

    def _data_of_target(self) -> set[Path]:
        own_name = re.compile(re.escape(self.target.name) + r"(\.\d+)?\.data")
        own = {path for path in self.target.parent.resolve().iterdir() if own_name.fullmatch(path.name)}
        try:
            return own and own & load(self.target).file.data_files
        except BadInput:
            return set()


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
    try:
        if target.exists() and not target.is_file():
            raise BadInput(f"cannot write {target}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".bnfold-", dir=target.parent) as scratch:
            yield Draft(target, Path(scratch))
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror or error}") from None
