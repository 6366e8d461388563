"""Writing a file so that a failure at any point leaves every existing file whole."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from bnfold.errors import BadInput


def refuse_to_overwrite(output: str | os.PathLike[str] | None, *inputs: object) -> None:
    """Raise if `output` is one of the inputs, by whatever name. Inputs that are no paths are skipped."""
    for source in inputs:
        if output is not None and isinstance(source, str | os.PathLike):
            with suppress(OSError):  # one of the two does not exist
                if Path(output).samefile(source):
                    raise BadInput(f"cannot write {output}: that would overwrite the input {source}")


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """An open file, which takes the name `target` if the block ends well."""
    with scratch_beside(target) as scratch:
        with (draft := scratch / target.name).open("wb") as file:
            yield file
        flush_before_replacing(draft, target)
        draft.replace(real(target))


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A folder from which a file can be renamed to `target`. It is gone afterwards whatever happens."""
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise BadInput(f"cannot write {target}: it is {'a folder' if target.is_dir() else 'no regular file'}")
        (folder := real(target).parent).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".bnfold-", dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror or error}") from None


def flush_before_replacing(draft: Path, target: Path) -> None:
    """If `target` exists, sync the draft to disk so that a crash cannot lose both, and copy the permissions."""
    if target.exists():
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        shutil.copymode(target, draft)


def real(path: Path) -> Path:
    """The path past any symbolic links. Unlike `Path.resolve`, this does not raise on a loop of them."""
    return Path(os.path.realpath(path))
