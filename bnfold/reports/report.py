"""What all reports share: the facts that trace a file to its check, and their form in JSON."""

import json
import math
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from bnfold.version import __version__


@dataclass(frozen=True)
class Digest:
    """`path` is None for a model that was given in memory."""

    path: Path | None
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """`read` and `written` list the files of models. Each model is followed by its external data."""

    version: str = __version__
    read: tuple[Digest, ...] = ()
    written: tuple[Digest, ...] = ()

    def to_json(self, **extra: object) -> str:
        """The fields as `--json` prints them, after those of `extra`."""
        return json.dumps(extra | _plain_fields(self), indent=2, allow_nan=False, default=str)


def _plain_fields(value: Any) -> dict[str, Any]:
    return {each.name: _plain(getattr(value, each.name)) for each in fields(value) if each.repr}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        # A report that is only one step of another, such as a fold's verification, has no files of its own.
        omitted = {each.name for each in fields(Report)} if isinstance(value, Report) and not value.read else set()
        return {name: item for name, item in _plain_fields(value).items() if name not in omitted}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
