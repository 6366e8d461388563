"""The network that weights belong to, and the error that asks the user for the flags that name it."""

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from torch import nn

from bnfold.errors import BadInput, blaming

Arguments = Mapping[str, object]

_WORDS = {"true": True, "false": False, "none": None, "null": None}

TRUST = "--trust, which lets the file run any code"
SPEC = "--model file.py:Name, package.module:Name, torchvision:NAME or timm:NAME"


class MissingFlag(BadInput):
    """Loading needs another flag. Unless the checkpoint `knows_inputs`, the message asks for their shape too."""

    def __init__(self, message: str, knows_inputs: bool = False) -> None:
        super().__init__(message)
        self.knows_inputs = knows_inputs


@dataclass(frozen=True)
class Architecture:
    name: str
    make: Callable[..., object]
    arguments: Arguments = field(default_factory=dict)
    neighbors: Mapping[str, object] = field(default_factory=dict)  # the other names in the user's file
    loads_its_weights: bool = False

    def build(self) -> nn.Module:
        advice = "Its arguments are given as --model-arg KEY=VALUE"
        with blaming(f"cannot build {self.name}", advice, MissingFlag):
            module = self.make(**self.arguments)
        if not isinstance(module, nn.Module):
            raise BadInput(f"{self.name} gives {type(module).__name__}, not a torch.nn.Module")
        return module

    def describes(self, module: object) -> bool:
        return inspect.isclass(self.make) and isinstance(module, self.make)


def parse_arguments(texts: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` pairs. A value is a Python literal, true, false or none in any case, or else text."""
    arguments: dict[str, object] = {}
    for text in [texts] if isinstance(texts, str) else texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not key.isidentifier():
            raise BadInput(f"--model-arg takes KEY=VALUE, as in num_classes=10, not '{text}'")
        try:
            arguments[key] = ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError):
            arguments[key] = _WORDS.get(value.lower(), value)
    return arguments
