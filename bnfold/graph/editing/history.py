"""The record of what was done to a graph: rewriting writes it, and checking reads it."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir


class RewriteId(NamedTuple):
    """What names a rewrite in every attempt. A position counts the nodes of `all_nodes`, before any edit."""

    pass_name: str
    position: int


@dataclass(frozen=True)
class Rewrite:
    """One step that can be checked and left out by itself."""

    id: RewriteId
    description: str
    touched: tuple[int, ...]  # the positions of the nodes that it changed or removed
    rescaled: tuple[ir.Value, ...] = ()  # tensors that now hold larger or smaller numbers
