"""Quantizes small graphs, and judges the results with onnxruntime alone."""

from collections import Counter

import numpy as np
import onnx
from graphs import build

import bnfold  # isort: split

import onnxruntime as ort  # after bnfold, which turns its telemetry off


def small_net(g, batch="batch"):
    y = g.Relu(g.bn(g.conv(g.input(batch, 3, 16, 16), ins=3, outs=32, name="first"), 32))
    return g.conv(g.Relu(g.conv(y, ins=32, outs=32, name="middle")), ins=32, outs=8, name="last")


def rows_for(model, count=40, seed=0, size=8):
    """Samples for a model's only input. Dynamic dimensions have `size`."""
    dims = [dim.dim_value or size for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    return np.random.default_rng(seed).standard_normal((count, *dims), np.float32)


def optimized(model, save_as=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(save_as or "")
    return ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)


def kernels(model, folder):
    """The operators that onnxruntime really runs."""
    optimized(model, folder / "optimized.onnx")
    return Counter(node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node)


def snr(got, want):
    return 10 * np.log10(np.square(want - want.mean()).sum() / max(np.square(got - want).sum(), 1e-30))


def least_snr(original, result, rows):
    """That of the worst output."""
    wanted, got = (optimized(model).run(None, {"x0": rows}) for model in (original, result))
    return min(map(snr, got, wanted))


def quantized(recipe, least=25, **options):
    """The report, once the result has kept its interface, and `least` decibels on new samples."""
    model = build(recipe)
    report = bnfold.quantize(model, data=rows_for(model), **options)
    onnx.checker.check_model(report.model, full_check=True)
    assert (report.model.graph.input, report.model.graph.output) == (model.graph.input, model.graph.output)
    assert least_snr(model, report.model, rows_for(model, 8, seed=1)) >= least
    return report
