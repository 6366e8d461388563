"""How a map crosses each operator.

A rule moves a map from a node's output to its inputs (backward), or from its inputs to its outputs
(forward), so that the result stays the same. Where it cannot, it raises Blocked.
"""

from bnfold.rewrite.passes.fold_maps.rules import arithmetic, channelwise, layout  # noqa: F401 (importing registers them)
from bnfold.rewrite.passes.fold_maps.rules.base import RULES, Maps, Moves, Site

__all__ = ["RULES", "Maps", "Moves", "Site"]
