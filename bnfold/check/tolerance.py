"""How closely a tensor must agree."""

import math

from bnfold.errors import BadInput


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise BadInput(f"the tolerance must be a finite number of 0 or more, not {tolerance}")
