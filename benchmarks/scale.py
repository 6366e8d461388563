"""How time and memory grow with a model's size. Needs 8 GB of free disk space."""

import resource
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from benchmarks.usage import print_table, usage_of


def write_model(path: Path, blocks: int, width: int, residual: bool = False, external: bool = False) -> Path:
    """Blocks of Gemm, BatchNorm and Tanh in a row, or of BatchNorm, Relu and Gemm on one residual stream."""
    tape, seeds = ir.tape.Tape(), count()

    def weight(shape: tuple[int, ...], low: float, high: float) -> ir.Value:
        seed = next(seeds)

        def make() -> ir.Tensor:
            return ir.Tensor(np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32))

        return tape.initializer(ir.LazyTensor(make, ir.DataType.FLOAT, ir.Shape(shape)), f"weight{seed}")

    def dense(x: ir.Value, gain: float = 1.0) -> ir.Value:
        bound = gain * (3 / width) ** 0.5
        return tape.op("Gemm", [x, weight((width, width), -bound, bound)])

    def normalize(x: ir.Value) -> ir.Value:
        ranges = ((0.6, 1.2), (-0.3, 0.3), (-0.3, 0.3), (0.8, 1.2))
        return tape.op("BatchNormalization", [x, *(weight((width,), *bounds) for bounds in ranges)])

    source = ir.val("input", ir.DataType.FLOAT, ["batch", width])
    x = dense(source) if residual else source
    for _ in range(blocks):
        if residual:
            x = tape.op("Add", [x, dense(tape.op("Relu", [normalize(x)]), gain=blocks**-0.5)])
        else:
            x = tape.op("Tanh", [normalize(dense(x))])
    output = dense(x) if residual else x
    output.type, output.shape = source.type, source.shape
    graph = ir.Graph(
        [source], [output], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 18}, name="scale"
    )
    ir.save(
        ir.Model(graph, ir_version=9),
        path,
        external_data=f"{path.name}.data" if external else None,
        size_threshold_bytes=0,
    )
    return path


CASES = {
    "chain of 1,000 BatchNorms": {"blocks": 1_000, "width": 16},
    "chain of 10,000": {"blocks": 10_000, "width": 16},
    "residual stream of 1,000": {"blocks": 1_000, "width": 16, "residual": True},
    "residual stream of 10,000": {"blocks": 10_000, "width": 16, "residual": True},
    "5,000 external tensors": {"blocks": 1_000, "width": 256, "external": True},
    "2.4 GB in 64 MB tensors": {"blocks": 36, "width": 4096, "external": True},
}


def rows() -> Iterator[list[object]]:
    for name, settings in CASES.items():
        row: list[object] = [name]
        with TemporaryDirectory() as folder:
            source = write_model(Path(folder, "model.onnx"), **settings)
            for number, flags in enumerate((["--no-verify"], [])):
                target = Path(folder, f"{number}.onnx")
                usage = usage_of(sys.executable, "-m", "bnfold", "fold", source, "-o", target, "--require-all", *flags)
                row += [usage.last_line] * 2 if usage.status else [f"{usage.seconds:.1f}", f"{usage.mebibytes:.0f}"]
        yield row


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    print_table(["model", "--no-verify, s", "MiB", "verified, s", "MiB"], rows())
