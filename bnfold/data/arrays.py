"""Reading the arrays of a .npy or .npz file a few rows at a time, compressed or not."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from bnfold.errors import BadInput


class StoredArray:
    def __init__(self, stream: IO[bytes]) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(stream)
        self.ndim = len(self.shape)
        self._stream = stream

    def rows(self, count: int) -> Iterator[NDArray[Any]]:
        """Consecutive batches of `count` rows."""
        if self.dtype.kind not in "biuf" or not self.shape:
            raise ValueError(f"it holds {self.dtype} of shape {list(self.shape)}, not rows of numbers")
        length, *row = self.shape
        if self._by_column:  # in Fortran order, each row is spread over the whole file
            whole = self._read(self.shape[::-1]).T
            yield from (whole[start : start + count] for start in range(0, length, count))
        else:
            yield from (self._read((min(count, length - start), *row)) for start in range(0, length, count))

    def _read(self, shape: tuple[int, ...]) -> NDArray[Any]:
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := self._stream.read(size)) < size:
            raise ValueError("it is cut short")
        return np.frombuffer(data, self.dtype).reshape(shape)


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if file.peek().startswith(npy.MAGIC_PREFIX):
            yield {"array": StoredArray(file)}
        elif zipfile.is_zipfile(file):
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            yield {name.removesuffix(".npy"): StoredArray(stack.enter_context(archive.open(name))) for name in members}
        else:
            raise BadInput(f"{path} is not a whole .npy or .npz file. For other data, write file.py:function")
