"""The second core.

Checking does two things at a time, as onnxruntime alone keeps only one core busy while it loads a model or runs a
BatchNorm. It and numpy release the GIL.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

HALF_THE_CORES = max((os.cpu_count() or 1) // 2, 1)
SMALL_MODEL_BYTES = 2**27  # larger ones are loaded one at a time, to save memory

_this_thread = threading.local()


class Workers(ThreadPoolExecutor):
    """Leaving their `with` block stops the models that they still run, so an error or Ctrl-C need not wait."""

    def __init__(self, count: int) -> None:
        self._options = _new_run_options()
        super().__init__(count, initializer=setattr, initargs=(_this_thread, "options", self._options))

    def __exit__(self, *_error: object) -> None:
        self._options.terminate = True
        self.shutdown(cancel_futures=True)

    def map_later(self, function: Callable[[T], R], items: Sequence[T]) -> Callable[[], list[R]]:
        """Start on the items. Whoever asks for the results lends a hand with those that are still waiting."""
        futures = [self.submit(function, item) for item in items]

        def results() -> list[R]:
            own = {index: function(items[index]) for index in reversed(range(len(items))) if futures[index].cancel()}
            return [own[index] if index in own else future.result() for index, future in enumerate(futures)]

        return results


def run_options() -> Any:
    """onnxruntime's options for a run on this thread."""
    return getattr(_this_thread, "options", None) or _new_run_options()


def _new_run_options() -> Any:
    from onnxruntime import RunOptions

    return RunOptions()


def two_at_a_time(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return list(map(function, items))
    with Workers(2) as workers:
        return list(workers.map(function, items))
