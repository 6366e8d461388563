"""The options that choose the rewrites.

Each field of `Options` is a keyword argument of `fold`, `inspect` and `export`, and a flag of those commands.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any, TypeVar

PerChannel = str | float | Iterable[float] | None

_Result = TypeVar("_Result")


def option(default: object, help: str, **for_click: object) -> Any:
    """A default of False makes the flag `--NAME`, True makes `--no-NAME`, and () makes a repeatable one."""
    return field(default=default, metadata={"help": help, **for_click})


@dataclass(frozen=True, kw_only=True)
class Options:
    merge: bool = option(True, "Leave parallel branches apart.")
    shrink: bool = option(True, "Keep every layer's width and place.")
    tidy: bool = option(True, "Leave unrelated nodes as they are.")
    adjacent_only: bool = option(False, "Change the values of no tensor that survives.")
    keep: tuple[str, ...] = option((), "Leave nodes with such a name alone. Repeatable.", metavar="GLOB")
    skip: tuple[str, ...] = option((), "Leave out this pass. Repeatable.", metavar="PASS")
    float_only: bool = option(False, "Also make the folds that would hurt int8 quantization.")
    equalize: bool = option(False, "Even out the channels' ranges, for a per-tensor quantizer.")
    as_conv: bool = option(False, "Write each BatchNorm that stays as a depthwise 1x1 Conv.")
    expand_weights: bool = option(False, "Store computed weights in full, even if the file grows.")
    require_all: bool = option(False, "Exit with 1 if any BatchNorm stays. Implies --float-only.")
    input_mean: PerChannel = option(None, "Make the model subtract this from each input channel.", metavar="M,M,M")
    input_std: PerChannel = option(None, "Make the model then divide each input channel by this.", metavar="S,S,S")
    reverse_channels: bool = option(False, "Make the model take BGR for RGB, or RGB for BGR.")
    opset: int | None = option(None, "First convert the model to this later opset.", metavar="N", type=int)
    set_shape: Any = option(
        (), "The result's input shape, as 1,3,48,320 or batch,3,224,224. Repeatable.", metavar="[NAME:]SHAPE"
    )

    def __post_init__(self) -> None:
        for name in ("keep", "skip"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        if self.adjacent_only:
            for name in ("merge", "shrink", "tidy"):
                object.__setattr__(self, name, False)

    def keeping(self, name: str) -> list[str]:
        """The patterns of `keep` that match a node's name. A name with brackets in it matches itself too."""
        return [pattern for pattern in self.keep if name == pattern or fnmatchcase(name, pattern)]


OPTIONS: dict[str, Field[Any]] = {declared.name: declared for declared in fields(Options)}


def flag_of(name: str) -> str:
    return f"--{'no-' if OPTIONS[name].default is True else ''}{name.replace('_', '-')}"


def takes_options(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Give a function a keyword argument for each option. It receives them together, as its parameter `options`."""

    @functools.wraps(function)
    def collecting(*args: Any, **keywords: Any) -> _Result:
        given = {name: keywords.pop(name) for name in OPTIONS if name in keywords}
        return function(*args, options=Options(**given), **keywords)

    signature = inspect.signature(function)
    own = [parameter for parameter in signature.parameters.values() if parameter.name != "options"]
    spelled_out = signature.replace(parameters=[*own, *inspect.signature(Options).parameters.values()])
    vars(collecting)["__signature__"] = spelled_out  # for help() and for completion
    return collecting
