"""What other runtimes and converters need of a result."""

from collections import Counter

import onnx
import pytest
from graphs import Builder, build, conv_bn, error, folded, left
from onnx import numpy_helper

import bnfold


def graphs_in(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from graphs_in(attribute.g)


def constant(g, *shape):
    return g.Constant(value=numpy_helper.from_array(g.normal(*shape).astype("f")))


def branching(g):
    x = g.Tanh(g.Conv(g.image(), constant(g, 6, 6, 1, 1)))
    then, otherwise = (g.body(lambda: g.Tanh(g.Conv(x, constant(g, 6, 6, 1, 1)))) for _ in range(2))
    return g.If(g.input(dtype=bool), then_branch=then, else_branch=otherwise)


def clashing(g):
    """Nodes are named after a weight that the fold makes, after a tensor, after each other, and not at all."""
    x = g.Tanh(conv_bn(g), name=f"{g.weights[0].name}_folded")
    return g.Tanh(g.Sin(g.Cos(g.Sin(x, name=x), name="twice"), name="twice"))


@pytest.mark.parametrize("recipe", [clashing, branching])
def test_every_node_has_a_name_of_its_own(recipe):
    graphs = list(graphs_in(bnfold.fold(build(recipe), verify=False).model.graph))
    names = Counter(name for graph in graphs for node in graph.node for name in (node.name, *node.output))
    names.update(value.name for graph in graphs for value in (*graph.input, *graph.initializer))
    assert "" not in names and set(names.values()) == {1}


def test_a_node_to_keep_keeps_its_name():
    model = build(lambda g: g.Sin(g.Relu(g.image())))
    name = model.graph.node[0].name = model.graph.node[0].output[0]
    assert bnfold.fold(model, keep=name).model.graph.node[0].name == name


def test_a_constant_whose_name_an_earlier_branch_uses_stays_a_node():
    model = build(lambda g: g.Min(branching(g), constant(g, 6)))
    inner = model.graph.node[-3].attribute[0].g.node[1].output[0]
    model.graph.node[-2].output[0] = model.graph.node[-1].input[1] = inner
    onnx.checker.check_model(bnfold.fold(model, verify=False).model)


def test_a_name_that_clashes_with_nothing_stays():
    assert bnfold.fold(build(conv_bn)).model.graph.node[0].name == "conv"


@pytest.mark.parametrize(("ir_version", "opset", "nodes"), [(9, 18, 0), (3, 8, 2)])
def test_constants_become_initializers(ir_version, opset, nodes):
    model = build(branching, ir_version=ir_version, opset=opset)
    result = bnfold.fold(model).model
    onnx.checker.check_model(result)
    assert sum(node.op_type == "Constant" for graph in graphs_in(result.graph) for node in graph.node) == nodes
    assert error(model, result) < 1e-6


def test_a_constant_stays_a_node_where_it_must():
    g = Builder()
    kept, output = g.Constant(value_floats=[1.0, 2.0], name="kept"), constant(g, 3)
    model = g.model([g.Pow(g.input(2), kept), output])
    assert [node.op_type for node in bnfold.fold(model, keep="kept").model.graph.node].count("Constant") == 2


def spelled_out_hardswish(g):
    x = conv_bn(g)
    return g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)


@pytest.mark.parametrize("name", ["hardswish", "HardSwish", "pads, hardswish"])
def test_a_pass_can_be_skipped(name):
    assert left(folded(spelled_out_hardswish)) == "Conv HardSwish Relu"
    assert left(folded(spelled_out_hardswish, skip=name)) == "Add Clip Conv Div Mul Relu"


def test_a_skipped_fold_is_reported():
    report = folded(conv_bn, skip="batchnorm")
    assert report.after.batchnorms == 1 and "--skip" in report.kept[0].detail


def test_an_unknown_pass_is_bad_input_and_the_help_lists_the_names(cli, model):
    result = cli("fold", model, "--skip", "hardswsh")
    assert result.exit_code == 2 and "Did you mean 'hardswish'" in result.stderr
    assert "dead-channels," in "".join(cli("fold", "--help").stdout.split())
