"""Running bnfold as a program, and seeing what it leaves on the disk."""

import subprocess
import sys

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def command(*arguments, prelude="", **settings):
    """The command line in a process of its own."""
    script = f"{prelude}\nfrom bnfold.cli import main\nmain()"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], text=True, **streams | settings)
