"""What bnfold needs to know about a library. Each part is optional."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from bnfold.errors import blaming
from bnfold.pytorch.checkpoints.architecture import Architecture, Arguments
from bnfold.reports import Shape

State = dict[str, Any]


@dataclass(frozen=True)
class Conventions:
    """How a library's users feed a model, and what they expect of its export."""

    example: object = None
    example_notes: tuple[str, ...] = ()  # shown unless the user gives a shape
    input_name: str = ""
    input_values: torch.Tensor | None = None  # the values to draw the first input from, if they are known
    output_names: tuple[str, ...] = ()
    names_the_batch_dimension: bool = True  # if False, a dynamic batch has no name in an otherwise static file
    # Readies the module for the shape of its first input, and gives the file's metadata.
    prepare: Callable[[Shape], Mapping[str, str]] = lambda shape: {}


class Source:
    name: str  # of the package
    # What a pickle may refer to without --trust. The docstring of rebuilding.py says what makes an entry safe.
    layers: tuple[str, ...] = ()  # packages, of which only the nn.Module classes count
    helpers: tuple[str, ...] = ()  # other classes, which layers keep instances of
    functions: tuple[str, ...] = ()
    renamed: ClassVar[dict[str, str]] = {}  # layers that older checkpoints have under another name

    def library(self) -> Any:
        with blaming(f"cannot import {self.name}", f"Install it with `pip install {self.name}`"):
            return importlib.import_module(self.name)

    def vetted(self, kind: type, state: State) -> State | None:
        """Of the attributes that an untrusted file gives an object, those to keep. None refuses the object."""
        return state

    def named(self, name: str, folder: Path | None, arguments: Arguments) -> Architecture | None:
        """What `--model LIBRARY:name` builds, if that is more than an attribute of the package."""
        return None

    def described(self, folder: Path, config: dict[str, Any], arguments: Arguments) -> Architecture | None:
        """What a folder's config.json describes, if this library wrote it."""
        return None

    def preferred_key(self, content: object) -> str | None:
        """Where the library's own loader would take the weights from."""
        return None

    def adopt(self, module: nn.Module, content: object) -> Conventions | None:
        """If the module is one of this library's, set it up for export. `content` is the whole checkpoint."""
        return None


def blank_image(*sizes: Any) -> torch.Tensor:
    """A batch of one. It takes no memory, since its sizes come from a file and have not been checked yet."""
    return torch.zeros(()).expand(1, *map(int, sizes))
