"""Subgraphs and local functions."""

import numpy as np
import pytest
from graphs import BN, build, error, folded, left, operators
from onnx import TensorProto, helper

import bnfold


def choose(g, yes, no):
    return g.info(g.If(g.input(dtype=bool), then_branch=g.body(yes), else_branch=g.body(no)), [None] * 4)


def test_both_branches_of_an_if_with_one_outer_weight():
    def recipe(g):
        x, weight = g.image(), g.const(g.normal(6, 6, 1, 1))
        return choose(g, *[lambda: g.bn(g.Conv(x, weight))] * 2)

    assert left(folded(recipe)) == "Conv Conv If"


def test_a_batchnorm_inside_after_a_conv_outside():
    def recipe(g):
        y = g.conv(x := g.image())
        return choose(g, lambda: g.bn(y), lambda: g.Tanh(x))

    assert left(folded(recipe)) == "Conv Identity If Tanh"


def test_a_reader_inside_a_subgraph_is_not_overlooked():
    def recipe(g):
        y = g.conv(g.image())
        return [g.bn(y), choose(g, lambda: g.Tanh(y, name="inner"), lambda: g.Tanh(y, name="inner"))]

    assert "Tanh 'inner'" in folded(recipe).kept[0].detail


def test_loop():
    def recipe(g):
        inputs = [g.info("i", [], np.int64), g.info("more", [], bool), g.info("state", ["batch", 6])]
        body = g.body(lambda: [g.info(g.Identity("more"), [], bool), g.Tanh(g.bn(g.dense("state")))], inputs)
        return g.info(g.Loop(g.const(3, np.int64), "", g.input("batch", 6), body=body), ["batch", 6])

    assert left(folded(recipe)) == "Gemm Identity Loop Tanh"
    assert bnfold.fold(build(recipe)).verification.equivalent


def test_scan_with_a_body_of_unknown_shapes():
    def recipe(g):
        body = g.body(lambda: g.bn(g.dense("row")), [g.info("row")])
        return g.info(g.Scan(g.input(4, 2, 6), body=body, num_scan_inputs=1), [4, 2, 6])

    assert left(folded(recipe)) == "Gemm Scan"


def define(g, inputs, recipe, attributes=()):
    """A local function. Its weights are Constant nodes."""
    outer, g.weights = g.weights, []
    body = g.body(recipe)
    constants = [helper.make_node("Constant", [], [weight.name], value=weight) for weight in g.weights]
    g.weights = outer
    opsets = [helper.make_opsetid("", g.opset)]
    g.functions.append(
        helper.make_function(
            "local", "Block", inputs, [body.output[0].name], [*constants, *body.node], opsets, attributes
        )
    )


def test_a_function_with_its_own_weights_stays_a_function():
    def recipe(g):
        define(g, ["a"], lambda: g.Tanh(g.bn(g.conv("a"))))
        return g.Block(g.Block(g.image(), domain="local"), domain="local")

    assert left(folded(recipe)) == "Block Block Conv Tanh"
    assert bnfold.fold(build(recipe)).verification.worst.error > 0


def test_a_function_that_is_passed_its_weights_is_inlined():
    def recipe(g):
        define(g, list("awgbmv"), lambda: g.BatchNormalization(g.Conv("a", "w"), *"gbmv"), ["epsilon"])
        g.functions[0].node[-1].attribute.append(helper.make_attribute_ref("epsilon", TensorProto.FLOAT))
        y = g.image()
        for epsilon in (0.1, 0.9):
            y = g.Block(y, g.normal(6, 6, 1, 1), *[g.positive(6)] * 4, domain="local", epsilon=epsilon)
        return y

    model = build(recipe)
    report = bnfold.fold(model, shrink=False)
    assert left(report) == "Conv Conv" and error(model, report.model) < 2e-5
    assert "inlined" in report.notes[0]


def test_a_function_is_not_inlined_for_nothing():
    def recipe(g):
        define(g, ["a"], lambda: g.Tanh("a"))
        return g.bn(g.Block(g.image(), domain="local"))

    assert operators(folded(recipe).model) == {"Block": 1, "Tanh": 1, BN: 1}


def test_a_name_is_not_moved_in_front_of_a_subgraph_that_has_it_too():
    def recipe(g):
        y, x = g.conv(g.image()), g.image()
        chosen = choose(g, lambda: g.Abs(g.Tanh(x)), lambda: g.Abs(x))
        g.bn(y)
        g.nodes[-1].output[0] = helper.get_node_attr_value(g.nodes[1], "then_branch").node[0].output[0]
        return [chosen, g.Tanh(g.nodes[-1].output[0])]

    assert not folded(recipe).kept


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_loop_input_does_not_hide_the_outer_tensor_of_its_name(is_nested):
    def recipe(g):
        outer, start = g.Relu(x := g.input(2, 3)), g.Neg(x)
        joined = g.Concat(outer, start, axis=0)

        def first():
            return g.Slice(joined, [1], [2], [0])

        def step():
            part = g.If("go", then_branch=g.body(first), else_branch=g.body(first)) if is_nested else first()
            return [g.info(g.Identity("go"), [], bool), g.Add(outer, part)]

        body = g.body(step, [g.info("turn", [], np.int64), g.info("go", [], bool), g.info(outer, [2, 3])])
        return g.info(g.Loop(g.const(2, np.int64), g.const(True, bool), start, body=body), [2, 3])

    result = bnfold.fold(model := build(recipe), verify=False).model
    assert "Concat" not in operators(result) and error(model, result) == 0


def test_shapes_are_known_past_an_if():
    def recipe(g):
        x = g.image()
        return g.pointwise(g.bn(g.Abs(choose(g, lambda: g.Tanh(x), lambda: g.Abs(x)).name)))

    assert not folded(recipe).kept


def test_keep_holds_inside_functions():
    def recipe(g):
        define(g, ["a"], lambda: g.bn("a", name="inner"))
        return g.Block(g.conv(g.Block(g.conv(g.image()), domain="local")), domain="local")

    assert operators(folded(recipe, keep="inner").model) == {"Block": 2, "Conv": 2, BN: 1}
