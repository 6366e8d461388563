"""Idle, dead and repeated nodes, layouts and activations."""

import numpy as np
import onnx
import pytest
from graphs import assert_agrees_at_extremes, build, error, folded, left, operators, save
from onnx import TensorProto
from untidy_graphs import Awkward, untidy_model

import bnfold


def last(g, x):
    return g.Transpose(x, perm=[0, 2, 3, 1])


def first(g, x):
    return g.Transpose(x, perm=[0, 3, 1, 2])


def keras_block(g):
    y = g.Elu(last(g, g.conv(g.image())))
    z = g.Elu(last(g, g.conv(first(g, y))))
    return g.conv(first(g, g.Concat(g.Max(g.Add(y, z), g.normal(6)), y, axis=3)), ins=12)


def cast_through(g, middle):
    return g.Tanh(g.Cast(g.Cast(g.image(), to=middle), to=TensorProto.FLOAT))


def chosen(g):
    x = g.image()
    bodies = {"then_branch": g.body(lambda: g.conv(x)), "else_branch": g.body(lambda: g.bn(g.Tanh(x)))}
    return g.bn(g.If(g.Equal(g.Shape(x, start=3), [6]), **bodies))


def focus(g):
    """YOLOv5's first layer."""
    x = g.image()
    rows = [g.Slice(x, [start], [2**62], [2], [2]) for start in (0, 1)]
    return g.Concat(*[g.Slice(y, [start], [2**62], [-1], [2]) for y in rows for start in (0, 1)], axis=1)


def concats(g):
    return g.Concat(g.Concat(g.Concat(g.image(), g.image(), axis=1), g.image(), axis=-3), g.image(), axis=1)


def relu6(g, x):
    return g.Clip(g.Add(x, 3.0), 0.0, 6.0)


def on_image(block):
    return lambda g: block(g, g.image())


CASES = {
    "dead": ("Tanh", on_image(lambda g, x: [g.conv(g.Relu(x)), g.Tanh(x)][1])),
    "outputs that are the same": ("Identity Tanh", on_image(lambda g, x: [g.Tanh(x), g.Identity(g.Tanh(x))])),
    "an input as output": ("Identity", lambda g: g.Dropout(g.image())),
    "a mask that is read": ("Dropout", lambda g: g.Dropout(g.image(), outputs=2)),
    "a table of zeros": ("Tanh", lambda g: g.Tanh(g.Add(np.zeros((6, 6)), g.image()))),
    "a gate of steepness 1": ("Mul Sigmoid", on_image(lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.0))))),
    "ones that broadcast": ("Mul", lambda g: g.Mul(g.input("batch", 6, 1), np.ones((6, 6)))),
    "resize by 1": ("Tanh", lambda g: g.Tanh(g.Resize(g.image(), "", [1.0] * 4, mode="cubic"))),
    "resize by a little": ("Resize", lambda g: g.Resize(g.image(), "", [1, 1, 1.1, 1], mode="linear")),
    "through a wider type": ("Tanh", lambda g: cast_through(g, TensorProto.DOUBLE)),
    "through a narrower type": ("Cast Cast Tanh", lambda g: cast_through(g, TensorProto.INT32)),
    "reshapes in a row": ("Reshape", lambda g: g.Unsqueeze(g.Flatten(g.image()), [1])),
    "slices along other axes": ("Concat Slice Slice Slice Slice", focus),
    "slices along one axis": ("Slice", lambda g: g.Slice(g.Slice(g.image(), [1], [5], [3]), [1], [3], [-1])),
    "concats along one axis": ("Concat", concats),
    "concats along other axes": (
        "Concat Concat",
        lambda g: g.Concat(g.input("batch", 6, 12, 6), g.Concat(g.image(), g.image(), axis=2), axis=1),
    ),
    "keras": ("Add Concat Conv Conv Conv Elu Elu Max", keras_block),
    "a layout that is an output": (
        "Relu Transpose",
        lambda g: [y := g.Relu(last(g, g.image())), first(g, y)],
    ),
    "a branch that is always taken": ("Conv", chosen),
    "computed twice": ("Add Conv", on_image(lambda g, x: g.Add(*[g.Conv(x, np.ones((6, 6, 1, 1))) for _ in "ab"]))),
    "other settings": ("Elu Elu Sub", on_image(lambda g, x: g.Sub(g.Elu(x), g.Elu(x, alpha=0.5)))),
    "hard swish": ("HardSwish", on_image(lambda g, x: g.Mul(g.Div(relu6(g, x), 6.0), x))),
    "hard swish, divided first": ("HardSwish", on_image(lambda g, x: g.Mul(g.Div(x, 6.0), relu6(g, x)))),
    "hard swish, not divided": ("HardSwish Mul", on_image(lambda g, x: g.Mul(x, relu6(g, x)))),
    "hard swish by its gate": ("HardSwish", on_image(lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=1 / 6)))),
    "another gate": ("HardSigmoid Mul", on_image(lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=0.1666)))),
    "hard sigmoid of keras": ("HardSigmoid", lambda g: g.Clip(g.Add(g.Mul(g.image(), 0.2), 0.5), 0.0, 1.0)),
    "hard sigmoid by min": ("HardSigmoid", lambda g: g.Div(g.Min(g.Relu(g.Add(g.image(), 3.0)), 6.0), 6.0)),
    "one slope": ("LeakyRelu", lambda g: g.PRelu(g.image(), np.full((6, 1, 1), 0.3))),
}


@pytest.mark.parametrize(("remains", "recipe"), CASES.values(), ids=CASES)
def test_tidies(remains, recipe):
    assert left(folded(recipe, merge=False)) == remains


def test_slices_join_before_opset_10():
    def recipe(g):
        return g.Slice(g.Slice(g.image(), starts=[1], ends=[-1], axes=[2]), starts=[0, 2], ends=[1, 9])

    assert left(folded(recipe, opset=9)) == "Slice"


@pytest.mark.parametrize("external", [False, True])
def test_equal_weights_are_stored_once(tmp_path, external):
    def recipe(g):
        weight, nearly = np.ones((6, 6, 3, 3)), np.ones((6, 6, 3, 3))
        nearly[-1, -1, -1, -1] = 2
        g.const(g.normal(5))
        return [g.Conv(g.image(), each) for each in (weight, nearly, weight)]

    bnfold.fold(save(model := build(recipe), tmp_path / "a.onnx", save_as_external_data=external), tmp_path / "b.onnx")
    result = onnx.load(tmp_path / "b.onnx")
    assert len(result.graph.initializer) == 2 and error(model, result) == 0


def test_a_branch_that_is_never_taken_needs_no_check():
    def recipe(g):
        def choice(inner):
            return g.If(g.const(True, bool), then_branch=g.body(inner), else_branch=g.body(inner))

        x = g.image()
        return choice(lambda: choice(lambda: g.Tanh(x)))

    report = bnfold.fold(build(recipe))
    assert (left(report), report.notes) == ("Tanh", ())


def squeezed(g, x):
    """As PyTorch exports `x.squeeze(-1)` where that size is open."""
    bodies = {"then_branch": g.body(lambda: g.Squeeze(x, [-1])), "else_branch": g.body(lambda: g.Identity(x))}
    return g.If(g.Equal(g.Shape(x, start=-1), [1]), **bodies)


def recurrent(g, x):
    return g.RNN(x, g.normal(1, 4, 6), g.normal(1, 4, 4), hidden_size=4)


def batched_if_need_be(g, x):
    bodies = {"then_branch": g.body(lambda: g.Unsqueeze(x, [0])), "else_branch": g.body(lambda: g.Identity(x))}
    return g.If(g.Equal(g.Size(g.Shape(x)), g.const(2, np.int64)), **bodies)


def only_for_one_size(g, x):
    bodies = {"then_branch": g.body(lambda: recurrent(g, g.Unsqueeze(x, [0]))), "else_branch": g.body(lambda: g.Neg(x))}
    return g.If(g.Equal(g.Shape("x0", start=-1), [1]), **bodies)


@pytest.mark.parametrize(
    ("rest", "ifs", "sizes"),
    [
        (lambda g, x: recurrent(g, g.Unsqueeze(x, [0])), 0, [1]),
        (
            lambda g, x: batched_if_need_be(g, g.Mul(x, g.ReduceMax(recurrent(g, g.Unsqueeze(x, [0])), keepdims=0))),
            0,
            [1],
        ),
        (recurrent, 0, [6]),
        (lambda g, x: recurrent(g, batched_if_need_be(g, x)), 2, [1, 6]),
        (only_for_one_size, 2, [1, 6]),
        (lambda g, x: g.Tanh(x), 1, [1, 6]),
    ],
    ids=["the first", "and a later test of the rank", "the second", "either will do", "in a branch", "no layer"],
)
def test_a_branch_goes_if_a_recurrent_layer_would_fail_after_it(rest, ifs, sizes):
    model = build(lambda g: g.info(rest(g, squeezed(g, g.input(2, 6, "length")))))
    result = bnfold.fold(model, verify=False).model
    assert operators(result)["If"] == ifs
    assert all(error(model, result, size) == 0 for size in sizes)


def untidy(g):
    g.Relu(x := g.image(), name="dead")
    return g.Add(g.Identity(x, name="idle"), g.Neg(g.Exp(1.0, name="constant")))


def test_options_and_count():
    assert (left(report := folded(untidy)), report.nodes_tidied) == ("Add", 4)
    assert folded(untidy, tidy=False).model == build(untidy)
    assert left(folded(untidy, keep=["dead", "idle", "constant"])) == "Add Exp Identity Neg Relu"


@pytest.mark.parametrize("seeds", [range(40), range(40, 80)], ids=str)
def test_random_graphs_keep_their_results_and_lose_most_nodes(seeds):
    before = after = 0
    for seed in seeds:
        result = bnfold.fold(model := untidy_model(seed), verify=False).model
        onnx.checker.check_model(result, full_check=True)
        assert error(model, result) < 2e-5 and result.graph.output == model.graph.output, seed
        assert operators(result).total() <= operators(model).total(), seed
        before, after = before + operators(model).total(), after + operators(result).total()
    assert after < before / 3


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_omitted_outputs_and_shadowed_names_are_exact_on_any_input(seed):
    result = bnfold.fold(model := Awkward(seed).model(), verify=False).model
    assert error(model, result) < 2e-5
    assert_agrees_at_extremes(model, result)


def test_rewriting_ends_though_a_dead_node_after_a_transpose_stays():
    def recipe(g):
        g.Relu(last(g, x := g.image()))
        return g.Tanh(x)

    assert left(folded(recipe, skip="dead-nodes")) == "Relu Tanh Transpose"
