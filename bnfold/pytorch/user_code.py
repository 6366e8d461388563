"""Finding the user's own code, and running it or PyTorch's without a traceback or a page of logs."""

import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from bnfold.errors import BadInput, BnfoldError, root_cause


@contextmanager
def blaming(what: str, advice: str = "") -> Iterator[None]:
    """Foreign code can raise anything, or exit. Whatever it does becomes one message that starts with `what`."""
    try:
        yield
    except BnfoldError:
        raise
    except SystemExit as error:
        raise BadInput(f"{what}: it exits. Put a script's own work under `if __name__ == '__main__'`") from error
    except Exception as error:
        raise BadInput(f"{what}: {root_cause(error).rstrip('.')}{advice and '. '}{advice}") from error


@contextmanager
def hosting() -> Iterator[None]:
    """Silence the libraries, and afterwards undo what finding the user's code did to the import path."""
    path = list(sys.path)
    libraries = {logger: logger.level for logger in map(logging.getLogger, ("torch", "torch.onnx", "onnxscript"))}
    try:
        for logger in libraries:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.path[:] = path
        for logger, level in libraries.items():
            logger.setLevel(level)


def import_from_working_folder() -> None:
    """Python leaves it out for an installed command. It may be a download, so it is added only for the user's code."""
    sys.path.append(str(Path.cwd()))


@dataclass(frozen=True)
class Definition:
    """A class or function, with the other names of the module that it was found in."""

    target: Callable[..., Any]
    neighbours: dict[str, Any]


def find(spec: str) -> Definition:
    """What `file.py:name` or `package.module:name` refers to."""
    home, _, name = spec.rpartition(":")
    import_from_working_folder()
    with blaming(f"cannot import {home}"):
        names = vars(_run_file(Path(home).expanduser()) if home.endswith(".py") else importlib.import_module(home))
    if not callable(target := names.get(name)):
        own = [key for key, value in names.items() if getattr(value, "__module__", None) == names["__name__"]]
        raise BadInput(f"{home} has no class or function '{name}'; it defines {listing(own) or 'none'}")
    return Definition(target, names)


def _run_file(path: Path) -> ModuleType:
    """Import a file by its path, so that both its absolute and its relative imports find their neighbours."""
    if not path.is_file():
        raise BadInput(f"cannot import {path}: there is no such file")
    folder = root = path.resolve().parent
    while (root / "__init__.py").exists():
        root = root.parent
    sys.path[:0] = [str(root)]
    sys.path.append(str(folder))
    # The last part is no identifier, so that a file named like an imported module does not replace it.
    name = ".".join([*folder.relative_to(root).parts, f"<{path.stem}>"])
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def listing(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
