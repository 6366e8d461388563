"""Recording which models a command reads, for its report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from bnfold.errors import BnfoldError
from bnfold.files.hashing import Hashing, chunks_of
from bnfold.files.load import Document, ModelLike, read_bytes, reopen
from bnfold.reports import Digest, Report

_Report = TypeVar("_Report", bound=Report)


class Provenance:
    def __init__(self) -> None:
        self._hashings: list[Hashing] = []

    def load(self, model: ModelLike) -> Document:
        """Load a model, and hash the very bytes that were read, since the command may replace their file."""
        file, path = read_bytes(model)
        self._hashings.append(Hashing(path, [file.data]))
        document = reopen(file, path)
        self.add(*sorted(document.file.data_files))
        return document

    def add(self, *paths: Path) -> None:
        self._hashings += [Hashing(path, chunks_of(path)) for path in paths]

    def digests(self) -> tuple[Digest, ...]:
        return tuple(hashing.digest() for hashing in self._hashings)

    def stamp(self, report: _Report) -> _Report:
        return replace(report, read=self.digests())


@contextmanager
def recording() -> Iterator[Provenance]:
    """The report of a failure is stamped too."""
    provenance = Provenance()
    try:
        yield provenance
    except BnfoldError as failure:
        if isinstance(failure.report, Report):
            failure.report = provenance.stamp(failure.report)
        raise
