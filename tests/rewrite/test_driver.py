"""What holds for every pass: logging, leaving out, shapes, notes and bounds on the work."""

import onnx
import onnx_ir as ir
import pytest
from graphs import BN, Builder, build, error, folded, left, session

import bnfold
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.history import RewriteId
from bnfold.rewrite.optimize import optimize
from bnfold.rewrite.options import Options
from bnfold.rewrite.passes.fold.affine import BUDGETS, FoldAffine
from bnfold.rewrite.propagate import Propagation


def optimized(recipe, excluded=()):
    model = ir.from_proto(build(recipe))
    analysis = Analysis(model)
    return model, analysis, optimize(model, analysis, Options(), dict.fromkeys(excluded, "failed"))


def everything(g):
    x = g.Tanh(g.Mul(g.conv(g.Pad(g.input(1, 6, 4, 4), [0, 0, 1, 1] * 2), pads=[0] * 4), 2.0))
    x = g.Tanh(g.Add(g.conv(x), g.pointwise(x)))
    x = g.Relu(g.bn(g.pointwise(x, outs=32), 32, gamma=[1, 0, 0, 0]))
    x = g.Tanh(g.pointwise(g.pointwise(x, ins=32, outs=12), ins=12))
    return g.GlobalAveragePool(g.pointwise(x))


def test_each_counter():
    report = folded(everything)
    counters = ["nodes_tidied", "constants_folded", "layers_merged", "layers_joined", "layers_reordered"]
    assert [getattr(report, name) for name in counters] == [1] * 5 and report.channels_removed == 16
    assert report.before.multiplications == 16 * (2 * 324 + 36 + 192 + 384 + 72 + 36)
    assert report.after.multiplications == 16 * (2 * 324 + 96 + 96) + 36


def test_each_rewrite_can_be_left_out_by_itself():
    *_, log = optimized(everything)
    for rewrite in log.rewrites:
        model, _, without = optimized(everything, [rewrite.id])
        assert (
            rewrite.id not in [each.id for each in without.rewrites] and len(without.rewrites) >= len(log.rewrites) - 2
        )
        assert error(build(everything), ir.to_proto(model)) < 2e-5


def test_a_rewrite_that_is_left_out_bars_its_node_from_no_other():
    *_, log = optimized(lambda g: g.conv(g.Tanh(g.bn(g.bn(g.Tanh(g.image()))))), [RewriteId(FoldAffine.name, 1)])
    assert [(each.action, each.detail[:22]) for each in log.batchnorms] == [
        ("kept", "it failed"),
        ("folded", f"into {BN}"[:22]),
    ]


def test_shapes_stay_true_as_the_graph_changes():
    model, analysis, _ = optimized(everything)
    values, proto = [node.outputs[0] for node in model.graph], ir.to_proto(model)
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values[:-1])
    shapes = {output.name: tuple(output.shape) for output in session(proto).get_outputs()}
    assert {value.name: analysis.shape(value) for value in values} == shapes


def test_noted_shapes_are_derived_anew():
    """The batch was opened by hand, and the notes still say 1."""
    g = Builder()
    y = g.Transpose(
        g.bn(g.Transpose(g.MatMul(g.Relu(g.input(1, 5, 6)), g.normal(6, 6)), perm=[0, 2, 1])), perm=[0, 2, 1]
    )
    model = onnx.shape_inference.infer_shapes(g.model(g.Tanh(y)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    notes = bnfold.fold(model).model.graph.value_info
    assert notes and all([d.dim_value for d in note.type.tensor_type.shape.dim] == [0, 5, 6] for note in notes)


def test_a_noted_rank_is_not_trusted():
    """With one sample, the Squeeze takes the batch axis too, and a Gemm would fail."""
    g = Builder()
    y = g.MatMul(g.Squeeze(g.GlobalAveragePool(g.input(2, 6, 4, 4))), g.normal(6, 4))
    model = onnx.shape_inference.infer_shapes(g.model(g.Tanh(g.Add(y, g.normal(4)))))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert "Gemm" not in left(bnfold.fold(model, verify=False))


@pytest.mark.parametrize(("opset", "layer", "kept"), [(29, "dense", 1), (29, "conv", 0), (99, "conv", 1)])
def test_an_operator_that_is_newer_than_its_rule_is_left_alone(opset, layer, kept):
    model = build(lambda g: g.bn(getattr(g, layer)(g.image() if layer == "conv" else g.input(2, 6))))
    model.opset_import[0].version = opset
    expected = kept or opset > onnx.defs.onnx_opset_version()
    assert bnfold.inspect(model).after.batchnorms == expected


@pytest.mark.parametrize(("length", "stays"), [(BUDGETS[-1] - 2, False), (BUDGETS[-1] + 2, True)])
def test_a_plan_has_a_budget(length, stays):
    def recipe(g):
        y = g.conv(g.image())
        for _ in range(length):
            y = g.MaxPool(y, kernel_shape=[2, 2], pads=[1, 1, 0, 0])
        return g.bn(y)

    assert [f"more than {BUDGETS[-1]} nodes" in kept.detail for kept in folded(recipe).kept] == [True] * stays


def test_maps_that_cannot_fold_do_not_all_walk_the_whole_way(monkeypatch):
    crossings, cross = [], Propagation._cross
    monkeypatch.setattr(Propagation, "_cross", lambda *args, **kwargs: crossings.append(1) or cross(*args, **kwargs))

    def work(depth):
        g = Builder()
        y = g.dense(g.input(1, 6))
        for _ in range(depth):
            y = g.Add(y, g.dense(g.Tanh(g.bn(y))))
        crossings.clear()
        assert bnfold.inspect(g.model(y)).after.batchnorms == depth
        return len(crossings)

    assert work(100) < 5 * work(25)


def test_branches_that_stay_apart_have_a_reason():
    (outcome,) = folded(lambda g: g.Add(g.conv(x := g.image(), (1, 7)), g.conv(x, (7, 1)), name="sum")).unmerged
    assert outcome.name == "sum" and "more multiplications" in outcome.detail
