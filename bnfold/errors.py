"""The ways in which a command fails, each with its exit status."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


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


def owns_its_faults(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a public function raise only BnfoldErrors: an unexpected exception becomes an InternalError."""

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except BnfoldError:
            raise
        except MemoryError:
            raise BadInput("out of memory") from None
        except Exception as error:
            if error.__traceback__ and not error.__traceback__.tb_next:
                raise  # the function never started, as the caller's arguments do not fit it
            raise InternalError(f"a fault in bnfold itself ({type(error).__name__}: {root_cause(error)})") from error

    return guarded


@contextmanager
def blaming(what: str, advice: str = "", failure: type[BadInput] = BadInput) -> Iterator[None]:
    """Turn any exception or exit of other people's code into a BadInput whose message starts with `what`."""
    try:
        yield
    except BnfoldError:
        raise
    except SystemExit as error:
        raise BadInput(f"{what}: it exits. Put a script's own work under `if __name__ == '__main__'`") from error
    except Exception as error:
        cause = f"{'there is no entry ' if type(error) is KeyError else ''}{root_cause(error).rstrip('.')}"
        raise failure(f"{what}: {cause}{advice and '. '}{advice}") from error


def root_cause(error: BaseException) -> str:
    """The message at the bottom of a chain of wrapped exceptions, on one line."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:500] or type(error).__name__
