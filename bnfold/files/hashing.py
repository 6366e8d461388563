"""SHA-256 on a thread. hashlib releases the GIL, so this takes next to no time from the command's own work."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import BinaryIO

from bnfold.errors import BadInput
from bnfold.reports import Digest

Chunk = bytes | memoryview

_CHUNK_BYTES = 2**24
_MOST_WAITING_CHUNKS = 64


class Hashing(Thread):
    """A daemon, so that a command that fails early need not wait for it."""

    def __init__(self, path: Path | None, chunks: Iterable[Chunk]) -> None:
        super().__init__(daemon=True)
        self._path, self._chunks, self._sha256 = path, chunks, hashlib.sha256()
        self._failure: OSError | None = None
        self.start()

    def run(self) -> None:
        try:
            for chunk in self._chunks:
                self._sha256.update(chunk)
        except OSError as error:
            self._failure = error
        self._chunks = ()

    def digest(self) -> Digest:
        self.join()
        if self._failure:
            raise BadInput(f"cannot read {self._path}: {self._failure.strerror}")
        return Digest(self._path, self._sha256.hexdigest())


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def write_and_hash(file: BinaryIO, chunks: Iterable[Chunk], path: Path) -> Hashing:
    """Write to `file`, which is to be called `path` in the end."""
    queue: Queue[Chunk | None] = Queue(_MOST_WAITING_CHUNKS)
    hashing = Hashing(path, iter(queue.get, None))
    try:
        for chunk in chunks:
            queue.put(chunk)
            file.write(chunk)
    finally:
        queue.put(None)
    return hashing
