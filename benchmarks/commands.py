"""How long each command takes, as a process and as a call past its imports, on a small and a large timm model."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import bnfold
from benchmarks.networks import create
from benchmarks.usage import print_table, usage_of

MODELS = ("regnety_002", "densenet201")
_REPEATS = 2


def times(name: str, folder: Path) -> Iterator[tuple[str, str]]:
    checkpoint, plain, folded = (folder / f"{name}{suffix}" for suffix in (".pt", ".onnx", ".folded.onnx"))
    torch.save(create(name)[0].state_dict(), checkpoint)
    calls = {
        "export": (
            [checkpoint, "--model", f"timm:{name}"],
            lambda: bnfold.export(checkpoint, plain, model=f"timm:{name}"),
        ),
        "inspect": ([plain], lambda: bnfold.inspect(plain)),
        "fold --no-verify": ([plain], lambda: bnfold.fold(plain, folded, verify=False)),
        "fold": ([plain], lambda: bnfold.fold(plain, folded)),
        "verify": ([plain, folded], lambda: bnfold.verify(plain, folded)),
        "bench": ([plain, folded], lambda: bnfold.bench(plain, folded)),
    }
    for command, (arguments, call) in calls.items():
        process = usage_of(sys.executable, "-m", "bnfold", *command.split(), *arguments)
        assert not process.status, process.last_line
        seconds = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        yield command, f"{process.seconds:.2f} / {min(seconds):.2f}"


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        columns = [dict(times(name, Path(scratch))) for name in MODELS]
    print_table(["command", *MODELS], ([f"`{command}`", *(c[command] for c in columns)] for command in columns[0]))
    print(f"--help: {min(usage_of(sys.executable, '-m', 'bnfold', '--help') for _ in range(5)).seconds:.2f} s")
