"""Measure the facts in bnfold/rewrite/policy/runtimes.py on this CPU. Each compares two small graphs."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.runtimes import in_onnxruntime, in_openvino, race
from benchmarks.usage import print_table


class Graph:
    """`graph.add("Relu")` appends a node that reads the last result. Arrays among its operands become weights."""

    def __init__(self, *shape: int) -> None:
        self.shape, self.channels, self.last, self.nodes, self.weights = shape, shape[1], "x", [], []

    def add(self, op_type: str, *operands: object, source: str | None = None, **attributes: object) -> "Graph":
        inputs = [source or self.last]
        for operand in operands:
            if not isinstance(operand, str):
                self.weights.append(numpy_helper.from_array(np.asarray(operand), f"w{len(self.weights)}"))
            inputs.append(operand if isinstance(operand, str) else self.weights[-1].name)
        self.last = f"y{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [self.last], **attributes))
        return self

    def conv(self, outputs: int, *kernel: int, group: int = 1, padded: bool = True, times: int = 1) -> "Graph":
        for _ in range(times):
            shape = (outputs, self.channels // group, *kernel)
            weights = np.random.default_rng(len(self.nodes)).normal(0, np.prod(shape[1:]) ** -0.5, shape)
            pads = [taps // 2 * padded for taps in kernel] * 2
            self.add("Conv", np.float32(weights), group=group, pads=pads).add("Relu")
            self.channels = outputs
        return self

    def save(self, path: Path) -> Path:
        x, y = (helper.make_tensor_value_info(name, 1, shape) for name, shape in [("x", self.shape), (self.last, None)])
        graph = helper.make_graph(self.nodes, "cost", [x], [y], self.weights)
        onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
        return path


class Fact(NamedTuple):
    name: str
    base: Graph
    other: Graph
    count: int | None = None  # with it, the result is the extra time for each, in multiplications; else it is a ratio


def _image(channels: int = 64, size: int = 56) -> Graph:
    """A tensor in the layout that the runtime uses between Convs."""
    return Graph(1, 3, size, size).conv(channels, 1, 1)


def _pooled(graph: Graph) -> Graph:
    """Copying a large output would hide what is measured."""
    return graph.add("MaxPool", kernel_shape=[1, 1], strides=[64, 64])


def _channels() -> Iterator[Fact]:
    def block(width: int) -> Graph:
        return _pooled(_image(64, 28).conv(width, 1, 1).conv(width, 3, 3, group=width).conv(64, 1, 1))

    for width in (56, 52, 50):
        yield Fact(f"a block of {width} channels, over one of 64", block(64), block(width))
    for size in (8, 12, 6):
        base, other = (_pooled(_image(8 * each, 28).conv(8 * each, 3, 3, group=8)) for each in (16, size))
        yield Fact(f"groups of {size} channels, over groups of 16", base, other)


def _operators() -> Iterator[Fact]:
    def difference(name: str, build: Callable[[Graph], Graph], size: int = 56) -> Fact:
        return Fact(f"{name}, for each number", _pooled(_image(64, size)), _pooled(build(_image(64, size))), 64 * 56**2)

    yield difference("Resize", lambda g: g.add("Resize", "", np.float32([1, 1, 2, 2])), 28)
    yield difference("linear Resize", lambda g: g.add("Resize", "", np.float32([1, 1, 2, 2]), mode="linear"), 28)
    yield difference("AveragePool", lambda g: g.add("AveragePool", kernel_shape=[2, 2], strides=[2, 2]))
    yield difference("GlobalAveragePool", lambda g: g.add("GlobalAveragePool"))
    yield difference("ReduceMean", lambda g: g.add("ReduceMean", axes=[2, 3]))
    yield difference("Add", lambda g: g.add("Add", g.last))
    yield difference("one more tensor between layers", lambda g: g.conv(64, 1, 1, group=64))
    yield difference("Pad", lambda g: g.add("Pad", [0, 0, 1, 1] * 2, ""))
    few, many = (_image(16, 1).conv(16, 1, 1, times=times) for times in (1, 65))
    yield Fact("one more Conv and Relu", few, many, 64)


def _copies() -> Iterator[Fact]:
    def scattered(size: int, writes: int) -> tuple[Graph, Graph]:
        scatter, concat = (Graph(1, size).add("Slice", [0], [writes], [1]).add("Relu") for _ in range(2))
        positions = np.stack([np.zeros(writes, np.int64), np.arange(writes)], axis=1)
        scatter.add("ScatterND", positions[None], scatter.last, source="x")
        update = concat.last
        return scatter, concat.add("Slice", [writes], [size], [1], source="x").add(
            "Concat", concat.last, source=update, axis=1
        )

    for size, writes in [(1024, 64), (4096, 256), (65536, 4096), (65536, 256)]:
        yield Fact(f"Slice and Concat, over a ScatterND of {writes} in {size}", *scattered(size, writes))
    base = Graph(64, 1024).add("Concat", "x", axis=1)
    for run in (64, 16, 4):
        yield Fact(
            f"Concat of runs of {run}, over runs of 1024", base, Graph(65536 // run, run).add("Concat", "x", axis=1)
        )

    def unbound(parts: int, is_transposed_first: bool) -> Graph:
        graph, results = Graph(1, 49, parts, 8, 32), []
        source = graph.add("Transpose", perm=[2, 0, 3, 4, 1]).last if is_transposed_first else "x"
        for index in range(parts):
            graph.add("Gather", np.int64(index), source=source, axis=0 if is_transposed_first else 2)
            results.append((graph if is_transposed_first else graph.add("Transpose", perm=[0, 2, 3, 1])).last)
        return graph.add("Max", *results[:-1])

    for parts in (3, 4, 8):
        yield Fact(
            f"a Transpose for each of {parts} parts, over one for all", unbound(parts, True), unbound(parts, False)
        )
    one_axis, free = (Graph(16, 16, 16, 16).add("Transpose", perm=perm) for perm in ([0, 2, 3, 1], [1, 3, 0, 2]))
    yield Fact("a free Transpose, over one that moves one axis", one_axis, free)


def _sequences() -> Iterator[Fact]:
    def padding(channels: int, size: tuple[int, int], kernel: tuple[int, int]) -> Fact:
        apart, whole = (Graph(1, channels, *size).conv(channels, 1, 1, group=channels) for _ in range(2))
        apart.add("Pad", [0, 0, kernel[0] // 2, kernel[1] // 2] * 2, "").conv(channels, *kernel, padded=False)
        return Fact(f"padding inside a {kernel} Conv on {size}, over a Pad", apart, whole.conv(channels, *kernel))

    for taps in (3, 9, 65):
        yield padding(32, (256, 1), (taps, 1))
    yield padding(64, (8, 1), (65, 1))
    for taps in (7, 17, 65):
        yield padding(32, (1, 256), (1, taps))
    for taps in (9, 33):
        row = Graph(1, 256, 1, 256).conv(256, 1, taps, group=256, times=4)
        yield Fact(
            f"depthwise Convs of {taps} taps in 1D, over 2D",
            row,
            Graph(1, 256, 256).conv(256, taps, group=256, times=4),
        )


def _times(load: Callable, graphs: list[Graph], folder: Path) -> tuple[float, float]:
    rng, loaders = np.random.default_rng(0), []
    for index, graph in enumerate(graphs):
        feed = {"x": rng.standard_normal(graph.shape, np.float32)}
        loaders.append(partial(load, graph.save(folder / f"{index}.onnx"), feed))
    milliseconds, (speedup,), _ = race(loaders)
    return milliseconds, milliseconds / speedup


def main() -> None:
    facts, columns = [*_channels(), *_operators(), *_copies(), *_sequences()], []
    with TemporaryDirectory() as folder:
        for load in (in_onnxruntime, in_openvino):
            one, two = _times(load, [_pooled(_image(64, 28).conv(64, 3, 3, times=n)) for n in (1, 2)], Path(folder))
            multiplication = (two - one) / (64 * 64 * 9 * 28**2)
            columns.append([])
            for fact in facts:
                base, other = _times(load, [fact.base, fact.other], Path(folder))
                cell = f"{(other - base) / multiplication / fact.count:,.0f}" if fact.count else f"{other / base:.2f}x"
                columns[-1].append(cell)
    print_table(["time of", "onnxruntime", "OpenVINO"], zip((fact.name for fact in facts), *columns, strict=True))


if __name__ == "__main__":
    main()
