"""Why a rewrite is not made."""

from enum import Enum


class Cause(Enum):
    """The kinds of obstacle, each with advice for the user, ordered from the hardest to remove to the easiest."""

    INEXACT = "no exact rewrite exists", "in the model's source, put each BatchNorm straight after its layer"
    INTERFACE = (
        "an input or output is in the way",
        "remove outputs that you do not need, or normalize outside the model",
    )
    NO_GAIN = "it would gain nothing", "nothing is lost; for a target without BatchNorm, pass --as-conv"
    LARGER = "the file would grow", "pass --expand-weights, or give each layer weights of its own"
    UNKNOWN = "bnfold does not know an operator", "export with standard operators, at an opset from 7 to 28"
    DYNAMIC = "a size is not known", "pass --set-shape, or export with fixed sizes"
    VARIABLE = "parameters are not constant", "store them as initializers that are not listed as inputs"
    TRAINING = "the model is in training mode", "export it again in eval mode"
    DAMAGED = "statistics are damaged", "recalibrate or retrain the model"
    QUANTIZED = "the model is already quantized", "fold before quantizing"
    PRECISION = "too many digits would be lost", "fold in float32 before converting, or pass --as-conv"
    OPTION = "an option rules it out", "drop --keep, --skip or --adjacent-only"
    INT8 = "int8 would lose accuracy", "if the model will not be quantized, pass --float-only"
    UNCHECKED = "it did not pass its check", "give real data with --inputs"

    def __init__(self, summary: str, advice: str) -> None:
        self.summary, self.advice = summary, advice

    @property
    def rank(self) -> int:
        return list(Cause).index(self)


class Blocked(Exception):
    """A rewrite that would not be exact or safe. The message continues a sentence about the node in the way."""

    def __init__(self, message: str, cause: Cause = Cause.INEXACT) -> None:
        super().__init__(message)
        self.cause = cause

    def detached(self) -> "Blocked":
        """A copy without the traceback, which would keep every array of its frames alive."""
        return Blocked(str(self), self.cause)
