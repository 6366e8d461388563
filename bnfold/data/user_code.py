"""Importing the user's classes and functions, named as `file.py:name` or `package.module:name`."""

import difflib
import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from bnfold.errors import BadInput, blaming
from bnfold.text import listing

_borrowed_names: set[str] = set()  # what `find` has added to sys.modules, for `hosting` to remove


@contextmanager
def hosting() -> Iterator[None]:
    """Silence torch's logs and warnings, and afterwards undo what `find` did to `sys.path` and `sys.modules`."""
    path = list(sys.path)
    libraries = {logger: logger.level for logger in map(logging.getLogger, ("torch", "torch.onnx", "onnxscript"))}
    try:
        for logger in libraries:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.path[:] = path
        while _borrowed_names:
            sys.modules.pop(_borrowed_names.pop(), None)
        for logger, level in libraries.items():
            logger.setLevel(level)


def import_from_working_folder() -> None:
    """Put the working folder on `sys.path`. It may hold untrusted files, so call this only to load the user's code."""
    sys.path.append(str(Path.cwd()))


def find(spec: str, for_workers: bool = False) -> tuple[Callable[..., Any], ModuleType]:
    """The class or function that `spec` names, and its module. `for_workers` lets spawned processes import it too."""
    home, _, name = spec.rpartition(":")
    import_from_working_folder()
    with blaming(f"cannot import {home}"):
        is_file = home.endswith(".py")
        module = _run_file(Path(home).expanduser(), for_workers) if is_file else importlib.import_module(home)
    target: Any = module
    with blaming(f"cannot import {name} from {home}"):
        for part in name.split("."):
            target = _member(owner := target, part)
            if target is None:
                break
    if not callable(target):
        raise BadInput(f"{home} has no class or function '{name}'{_alternatives(owner, part)}")
    return target, module


def _member(owner: Any, name: str) -> object:
    """An attribute, which a library may import only when asked, or else a package's submodule."""
    found = getattr(owner, name, None)
    if found is None and hasattr(owner, "__path__") and importlib.util.find_spec(f"{owner.__name__}.{name}"):
        return importlib.import_module(f"{owner.__name__}.{name}")
    return found


def _alternatives(owner: Any, name: str) -> str:
    own = [key for key, value in getattr(owner, "__dict__", {}).items() if _is_defined_in(owner, value)]
    if own and not hasattr(owner, "__path__"):
        return f"; it defines {listing(own)}"
    similar = difflib.get_close_matches(name, dir(owner))
    return f"; the nearest names are {listing(similar)}" if similar else ""


def _is_defined_in(owner: object, value: object) -> bool:
    return callable(value) and getattr(value, "__module__", None) == getattr(owner, "__name__", "")


def imported_files() -> list[str | None]:
    """The path of every imported module, including the user's files and whatever they import."""
    return [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]


def _run_file(path: Path, for_workers: bool) -> ModuleType:
    """Import a file by its path, so that both its absolute and its relative imports find their neighbors."""
    if not path.is_file():
        raise BadInput(f"cannot import {path}: there is no such file")
    path = path.resolve()
    folder = root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    sys.path[:0] = [str(root)]
    sys.path.append(str(folder))
    package = folder.relative_to(root).parts
    name = ".".join([*package, path.stem])  # by which a spawned process imports the file again
    if for_workers and getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    if for_workers and name not in sys.modules and "." not in path.stem:
        _borrowed_names.add(name)
    else:  # a name that no import can clash with, since the file may be called like a loaded module
        name = ".".join([*package, f"<{path.stem}>"])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
