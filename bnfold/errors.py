"""The ways in which a command fails, each with its exit status."""


class BnfoldError(Exception):
    """A failure with a message for the user. `report` holds what was found up to then, if anything."""

    exit_status: int

    def __init__(self, message: str, report: object = None) -> None:
        super().__init__(message)
        self.report = report


class CheckFailed(BnfoldError):
    """The models differ, or a gate failed."""

    exit_status = 1


class BadInput(BnfoldError):
    """Bad usage, or a file that cannot be read or written."""

    exit_status = 2


class CouldNotVerify(BnfoldError):
    """A model does not run, or gave nothing that is worth comparing."""

    exit_status = 3


class InternalError(BnfoldError):
    """A fault in bnfold itself. Its `__cause__` is the exception that was not expected."""

    exit_status = 4


def root_cause(error: BaseException) -> str:
    """The message at the bottom of a chain of wrapped exceptions, on one line."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:500] or type(error).__name__
