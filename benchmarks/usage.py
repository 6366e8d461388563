"""Measuring the time and memory of a command, and printing such figures."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    mebibytes: float
    status: int
    last_line: str


def usage_of(*command: object) -> Usage:
    """Measured from a small process in between, as a child's peak memory starts from its parent's."""
    done = subprocess.run([sys.executable, __file__, *map(str, command)], capture_output=True, check=True)
    return Usage(*json.loads(done.stdout))


def print_table(header: list[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


if __name__ == "__main__":
    start = time.perf_counter()
    child = subprocess.run(sys.argv[1:], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    lines = (child.stderr if child.returncode else child.stdout).splitlines() or [""]
    print(json.dumps([seconds, peak, child.returncode, lines[-1]]))
