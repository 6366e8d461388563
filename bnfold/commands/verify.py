"""`bnfold verify`: whether two models compute the same."""

from bnfold.check.baseline import Checking
from bnfold.check.lossy import check_lossy
from bnfold.check.pair import Pair
from bnfold.check.runtime import Libraries, Runtime
from bnfold.check.snr import check_min_snr
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.errors import BadInput, CheckFailed, CouldNotVerify, owns_its_faults
from bnfold.files.load import Document, ModelLike
from bnfold.files.provenance import Provenance
from bnfold.files.repairs import runnable
from bnfold.reports import VerifyReport


@owns_its_faults
def verify(
    original: ModelLike,
    other: ModelLike,
    *,
    by_position: bool = False,
    tolerance: float | None = None,
    min_snr: float | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> VerifyReport:
    """Run both models on the same inputs, and compare what they compute.

    With `min_snr`, `other` may be lossy: it passes if each output has a signal-to-noise ratio of so many decibels.
    """
    if min_snr is not None:
        check_min_snr(min_snr)
        if tolerance is not None:
            raise BadInput("--min-snr takes the place of --tolerance: give only one of them")
    checking = Checking(tolerance, input_shapes, inputs, seed, Runtime(tuple(custom_ops)))
    provenance = Provenance()

    def opened(model: ModelLike) -> Document:
        return runnable(provenance.load(model))

    try:
        if min_snr is not None:
            return provenance.stamp(check_lossy(opened(original), opened(other), checking, by_position, min_snr))
        pair = Pair(opened(original), opened(other), checking, by_position)
        return provenance.stamp(pair.check())
    except (CheckFailed, CouldNotVerify) as failure:
        return provenance.stamp(VerifyReport.of(failure))
