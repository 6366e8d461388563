"""What `fold` and `inspect` return for several models."""

from dataclasses import dataclass
from pathlib import Path

from bnfold.reports.fold import FoldReport


@dataclass(frozen=True)
class BatchEntry:
    """What a call on this model alone would have given."""

    source: Path
    exit_status: int
    error: str | None
    report: FoldReport | None


@dataclass(frozen=True)
class BatchReport:
    """`skipped` holds the outputs of earlier runs that were found among the models."""

    models: tuple[BatchEntry, ...]
    skipped: tuple[Path, ...]

    @property
    def failed(self) -> tuple[BatchEntry, ...]:
        return tuple(entry for entry in self.models if entry.exit_status)
