"""Builds small ONNX graphs, and judges folded ones with onnxruntime alone."""

from collections import Counter
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

import bnfold  # isort: split

import onnxruntime as ort  # after bnfold, which turns its telemetry off

BN = "BatchNormalization"
MIXED = (1.3, -0.6)
TOLERANCE = {np.float16: 1e-2, np.float32: 2e-5, np.float64: 1e-10}


class Builder:
    """`g.Relu(x)` adds a node and returns its output. Arrays and numbers among the inputs become weights."""

    def __init__(self, seed=0, dtype=np.float32, opset=18, ir_version=9):
        self.rng, self.dtype, self.opset, self.ir_version = np.random.default_rng(seed), dtype, opset, ir_version
        self.inputs, self.nodes, self.weights, self.functions = [], [], [], []
        self._numbers = count()

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, name=None, **attributes):
            names = [f"{op_type.lower()}{next(self._numbers)}" for _ in range(outputs)]
            operands = [x if isinstance(x, str) else self.const(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, operands, names, name, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def info(self, name, shape=None, dtype=None):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )

    def input(self, *shape, dtype=None):
        self.inputs.append(self.info(f"x{len(self.inputs)}", shape, dtype))
        return self.inputs[-1].name

    def image(self):
        """Channels, height and width are equal, so that a map on the wrong axis would still fit."""
        return self.input("batch", 6, 6, 6)

    def const(self, values, dtype=None):
        """Lists of whole numbers are int64, and anything else has the graph's type."""
        is_index = isinstance(values, list) and all(isinstance(v, int) for v in values)
        array = np.asarray(values, dtype or (np.int64 if is_index else self.dtype))
        self.weights.append(numpy_helper.from_array(array, f"w{next(self._numbers)}"))
        return self.weights[-1].name

    def normal(self, *shape):
        return self.rng.normal(0, 0.4, shape)

    def positive(self, *shape):
        return self.rng.uniform(0.6, 1.4, shape)

    def conv(self, x, kernel=(3, 3), ins=6, outs=6, bias=True, **attributes):
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [k // 2 for k in kernel] * 2)
        weight = self.normal(outs, ins // attributes.get("group", 1), *kernel)
        weight /= np.sqrt(weight[0].size) * 0.4
        return self.Conv(x, weight, *([self.normal(outs)] if bias else []), **attributes)

    def pointwise(self, x, **settings):
        return self.conv(x, (1, 1), **settings)

    def dense(self, x, ins=6, outs=6):
        return self.Gemm(x, self.normal(outs, ins), self.normal(outs), transB=1)

    def bn(self, x, channels=6, gamma=None, variance=None, **attributes):
        gamma = self.positive(channels) if gamma is None else np.resize(gamma, channels)
        variance = self.positive(channels) if variance is None else np.resize(variance, channels)
        return self.BatchNormalization(x, gamma, self.normal(channels), self.normal(channels), variance, **attributes)

    def body(self, build, inputs=()):
        """A subgraph of the nodes that `build` adds. It returns the outputs, as names or value infos."""
        outer, self.nodes = self.nodes, []
        outputs = [self.info(o) if isinstance(o, str) else o for o in _listed(build())]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, f"body{next(self._numbers)}", inputs, outputs)

    def model(self, outputs):
        outputs = [onnx.ValueInfoProto(name=o) if isinstance(o, str) else o for o in _listed(outputs)]
        domains = {node.domain for node in self.nodes} - {""}
        model = helper.make_model(
            helper.make_graph(self.nodes, "test", self.inputs, outputs, self.weights),
            ir_version=self.ir_version,
            opset_imports=[helper.make_opsetid("", self.opset), *(helper.make_opsetid(d, 1) for d in sorted(domains))],
            functions=self.functions,
        )
        model = onnx.shape_inference.infer_shapes(model)
        del model.graph.value_info[:]
        return model


def _listed(outputs):
    return outputs if isinstance(outputs, list | tuple) else [outputs]


def build(recipe, **settings):
    builder = Builder(**settings)
    return builder.model(recipe(builder))


def conv_bn(g):
    return g.Relu(g.bn(g.conv(g.image(), name="conv"), name="bn"))


def save(model, path, **settings):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save(copy, path, **settings)
    return path


def operators(model):
    found, bodies = Counter(), [model.graph, *model.functions]
    for body in bodies:
        found.update(node.op_type for node in body.node if node.op_type != "Constant")
        bodies += [a.g for node in body.node for a in node.attribute if a.HasField("g")]
    return found


def widths(model):
    """The number of output channels of each layer, in order."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    dims = {info.name: info.type.tensor_type.shape.dim for info in (*graph.value_info, *graph.output)}
    axes = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}
    return [dims[node.output[0]][axes[node.op_type]].dim_value for node in graph.node if node.op_type in axes]


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)


def error(original, folded, size=7):
    """The largest difference in any output, relative to that output, at two batch sizes."""
    before, after = session(original), session(folded)
    worst = 0.0
    for batch in (2, 3):
        rng, feeds = np.random.default_rng(batch), {}
        for arg in before.get_inputs():
            shape = [d if isinstance(d, int) else size if axis else batch for axis, d in enumerate(arg.shape)]
            dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(arg.type[7:-1].upper()))
            feeds[arg.name] = np.full(shape, batch == 2) if dtype.kind == "b" else rng.normal(size=shape).astype(dtype)
        for want, got in zip(before.run(None, feeds), after.run(None, feeds), strict=True):
            assert want.shape == got.shape
            assert np.isfinite(want).all() and np.isfinite(got).all()
            want = want.astype(np.float64)
            worst = max(worst, np.abs(want - got).max() / max(np.abs(want).max(), 1e-30))
    return worst


# The mean and deviation of inputs: tiny, huge, raw 16-bit readings, and far from zero.
EXTREMES = ((0, 1e-9), (0, 1e6), (3e4, 2e4), (-300, 1))


def _largest_before(model, feeds):
    """For each tensor, the largest number in it or in any that it is computed from."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    arrays, largest = dict(zip(names, session(copy).run(None, feeds), strict=True)), {}
    for node in model.graph.node:
        earlier = max((largest.get(name, 0) for name in node.input), default=0)
        for name in filter(None, node.output):
            largest[name] = np.abs(arrays[name]).max(initial=earlier) if arrays[name].dtype.kind == "f" else 0
    return largest


def assert_agrees_at_extremes(original, folded, size=7):
    """On an empty batch and on inputs of every magnitude, wherever the original runs.

    Such inputs can magnify rounding, so the allowance grows with what a change in their last digits does.
    Where large terms cancel, the original too is only as exact as their last digit.
    """
    before, after, rng = session(original), session(folded), np.random.default_rng(0)
    for batch, (mean, deviation) in [(0, (0, 1)), *((3, extreme) for extreme in EXTREMES)]:
        feeds = {}
        for arg in before.get_inputs():
            shape = [d if isinstance(d, int) else size if axis else batch for axis, d in enumerate(arg.shape)]
            feeds[arg.name] = np.float32(rng.normal(mean, deviation, shape))
        try:
            wanted = before.run(None, feeds)
        except Exception:  # onnxruntime's errors share no base class
            assert batch == 0
            continue
        nudged = {name: np.float32(x * rng.normal(1, 2e-5, x.shape)) for name, x in feeds.items()}
        results = zip(original.graph.output, wanted, before.run(None, nudged), after.run(None, feeds), strict=True)
        for output, want, near, got in results:
            assert want.shape == got.shape
            allowed = 2e-5 * np.abs(want).max(initial=0) + np.abs(near - want).max(initial=0)
            if (excess := np.abs(got - want).max(initial=0) - allowed) > 0:
                assert excess <= 2**-23 * _largest_before(original, feeds)[output.name], (mean, deviation)
            assert np.isfinite(got).all() or not np.isfinite(want).all()


def folded(recipe, dtype=np.float32, opset=18, **options):
    """Fold without bnfold's own check, which would hide a fault by leaving the rewrite out, and judge the result."""
    model = build(recipe, dtype=dtype, opset=opset)
    report = bnfold.fold(model, verify=False, **options)
    assert error(model, report.model) <= TOLERANCE[dtype]
    assert len(report.model.graph.node) <= len(model.graph.node)
    assert report.model.graph.input == model.graph.input
    assert report.model.graph.output == model.graph.output
    onnx.checker.check_model(report.model)
    return report


def left(report):
    """The operators that remain, sorted, as text."""
    return " ".join(sorted(operators(report.model).elements()))
