"""How closely each tensor must agree."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from bnfold.check.traits import Traits
from bnfold.errors import BadInput
from bnfold.graph.view import PRECISION_OF


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise BadInput(f"the tolerance must be a finite number of 0 or more, not {tolerance}")


@dataclass(frozen=True)
class Tolerances:
    traits: Mapping[str, Traits]
    explicit: float | None  # the user's own
    channel_leeway: float = 1  # a channel may be this many times further off than a whole tensor

    def of(self, tensor: str) -> float:
        default = self.traits[tensor].tolerance or PRECISION_OF[ir.DataType.FLOAT].tolerance
        return default if self.explicit is None else self.explicit

    def is_binding(self, tensor: str) -> bool:
        """Whether no experiment may widen it. Past a jump, no tolerance could hold."""
        return self.explicit is not None and not self.traits[tensor].jumps
