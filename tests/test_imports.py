"""Imports run one way, so that each folder can be read without those above it."""

import ast
import subprocess
import sys
from pathlib import Path

import bnfold

ROOT = Path(bnfold.__file__).parent
# A part may import itself and the layers before its own.
LAYERS = [
    "version errors limits text garbage",
    "reports data",
    "algebra",
    "graph",
    "files",
    "rewrite check",
    "pytorch quantization",
    "commands",
]
HEIGHTS = {
    part: height for height, layer in enumerate([*LAYERS, "__init__", "cli", "__main__"]) for part in layer.split()
}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                package, part, *_ = [*filter(None, f"{getattr(node, 'module', '')}.{alias.name}".split(".")), None]
                if package == "bnfold":
                    yield part if part in HEIGHTS else "__init__"


def test_imports_run_one_way():
    owners = {path: Path(path.relative_to(ROOT).parts[0]).stem for path in ROOT.rglob("*.py")}
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path, own in owners.items()
        for part in parts_imported_by(path)
        if part != own and HEIGHTS[part] >= HEIGHTS[own]
    ]
    assert not upward


def test_the_reports_need_only_a_bare_import():
    script = "import sys, bnfold; bnfold.reports.FoldReport; assert not {'onnx', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
