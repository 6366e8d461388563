"""`bnfold verify`: whether two models compute the same."""

from bnfold.check.baseline import Checking
from bnfold.check.pair import Pair
from bnfold.check.runtime import Libraries, Runtime
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.errors import CheckFailed, CouldNotVerify, owns_its_faults
from bnfold.files.load import ModelLike, load
from bnfold.files.repairs import runnable
from bnfold.reports import VerifyReport


@owns_its_faults
def verify(
    original: ModelLike,
    other: ModelLike,
    *,
    by_position: bool = False,
    tolerance: float | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> VerifyReport:
    """Run both models on the same inputs, and compare what they compute."""
    checking = Checking(tolerance, input_shapes, inputs, seed, Runtime(tuple(custom_ops)))
    try:
        return Pair(runnable(load(original)), runnable(load(other)), checking, by_position).check()
    except (CheckFailed, CouldNotVerify) as failure:
        return VerifyReport.of(failure)
