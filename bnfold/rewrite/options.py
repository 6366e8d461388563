"""What the user lets the rewrites do."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, kw_only=True)
class Options:
    merge: bool = True
    shrink: bool = True
    tidy: bool = True
    adjacent_only: bool = False
    float_only: bool = False
    require_all: bool = False  # also makes the folds that `float_only` allows, where no safe one exists
    as_conv: bool = False
    expand_weights: bool = False
    opset: int | None = None
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        implied = dict.fromkeys(("merge", "shrink", "tidy"), False) if self.adjacent_only else {}
        for name, value in implied.items():
            object.__setattr__(self, name, value)

    def keeping(self, name: str) -> list[str]:
        """The patterns of `keep` that match a node's name, which may well hold brackets."""
        return [pattern for pattern in self.keep if name == pattern or fnmatchcase(name, pattern)]
