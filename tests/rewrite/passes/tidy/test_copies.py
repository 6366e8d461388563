"""Scatters, slices, concatenations and transposes that copy more than they need to."""

import random

import numpy as np
import pytest
from graphs import build, error, left, operators

import bnfold

CACHE = (2, 8, 12, 16)


def tidied(recipe, opset=18):
    """These rewrites only move numbers, so the result is the same to the last bit."""
    report = bnfold.fold(model := build(recipe, opset=opset), verify=False)
    assert error(model, report.model) == 0 and report.nodes_tidied >= 0
    return report


def assign(g, x, *where, shape=CACHE, edit=lambda table: table, **attributes):
    """`x[where] = y`, with the table of positions that PyTorch exports."""
    table = edit(np.moveaxis(np.indices(shape[: len(where)]), 0, -1)[where])
    return g.ScatterND(x, g.const(table, np.int64), g.input(*table.shape[:-1], *shape[len(where) :]), **attributes)


def scatter(*where, **settings):
    return lambda g: assign(g, g.input(*CACHE), *where, **settings)


def swap_two(table):
    table = table.copy()
    table[-1, -1, -1, :2] = table[-1, -1, -1, 1::-1]
    return table


SCATTERS = {
    "in the middle": ("Concat Slice Slice", scatter(*np.s_[:, :, 2:6, :])),
    "at the front": ("Concat Slice", scatter(*np.s_[:, :3, :, :])),
    "at the end": ("Concat Slice", scatter(*np.s_[1:, :, :, :])),
    "everywhere": ("Identity", scatter(*np.s_[:, :, :, :])),
    "counted from the end": ("Concat Slice Slice", scatter(*np.s_[:, :, 2:6, :], edit=lambda table: table - CACHE)),
    "within two axes": ("ScatterND", scatter(*np.s_[:, 1:, 2:6, :])),
    "within two axes from the front": ("ScatterND", scatter(*np.s_[:, :7, :6, :])),
    "every other row": ("ScatterND", scatter(*np.s_[:, :, 2:8:2, :])),
    "backward": ("ScatterND", scatter(*np.s_[:, :, 6:2:-1, :])),
    "nearly in order": ("ScatterND", scatter(*np.s_[:, :, 2:6, :], edit=swap_two)),
    "added": ("ScatterND", scatter(*np.s_[:, :, 2:6, :], reduction="add")),
    "a flat table": ("ScatterND", scatter(*np.s_[:, :, 2:6, :], edit=lambda table: table.reshape(-1, 4))),
    "a few whole rows": ("ScatterND", scatter(*np.s_[:, :, 2:6])),
    "short runs": ("ScatterND", scatter(*np.s_[:, :, :, 2:6])),
}


@pytest.mark.parametrize(("remains", "recipe"), SCATTERS.values(), ids=SCATTERS)
def test_an_assignment_to_a_slice_becomes_a_concat(remains, recipe):
    assert left(tidied(recipe)) == remains


def test_a_small_assignment_does_not_copy_a_large_tensor_twice():
    shape = (2, 8, 100, 16)
    assert left(tidied(lambda g: assign(g, g.input(*shape), *np.s_[:, :, 5:6, :], shape=shape))) == "ScatterND"


def test_a_cache_that_is_filled_in_parts_is_one_concat():
    def recipe(g):
        x = g.input(*CACHE)
        for start, end in ((0, 2), (2, 6), (6, 12)):
            x = assign(g, x, *np.s_[:, :, start:end, :])
        return x

    assert left(tidied(recipe, opset=11)) == "Concat"


def of_parts(*bounds):
    def recipe(g):
        parts = g.input(2, 2, 6), g.input(2, 3, 6), np.zeros((2, 0, 6)), g.input(2, 4, 6)
        return g.Tanh(g.Slice(g.Concat(*parts, axis=-2), *bounds))

    return recipe


PARTS = {
    "one part": ("Tanh", of_parts([2], [5], [1])),
    "two parts": ("Concat Tanh", of_parts([-7], [99], [1])),
    "within a part": ("Slice Tanh", of_parts([5], [9], [1], [2])),
    "a part, and along another axis": ("Slice Tanh", of_parts([2, 1], [5, 3], [1, 2])),
    "across a border": ("Concat Slice Tanh", of_parts([1], [5], [1])),
    "backward": ("Concat Slice Tanh", of_parts([4], [1], [1], [-1])),
    "along another axis": ("Concat Slice Tanh", of_parts([2], [5], [2])),
}


@pytest.mark.parametrize(("remains", "recipe"), PARTS.values(), ids=PARTS)
def test_a_slice_of_a_concat_reads_its_parts(remains, recipe):
    assert left(tidied(recipe)) == remains


@pytest.mark.parametrize("seed", range(60))
def test_random_slices_and_concats(seed):
    pick, opset = random.Random(seed).choice, (9, 13, 18)[seed % 3]

    def recipe(g):
        lengths = {g.input(2, length): length for length in (3, 4)}
        for _ in range(10):
            x = pick(list(lengths)[-3:])
            start, end = pick([0, 0, 1, 3, 4, -2, -3, -99]), pick([3, 4, 7, -1, -3, 2**62])
            step = 1 if opset < 10 else pick([1, 1, 1, 2, 3, 2**62])
            if pick([True, False, False]) or not (length := len(range(lengths[x])[start:end:step])):
                other = pick(list(lengths))
                lengths[g.Concat(x, other, axis=1)] = lengths[x] + lengths[other]
            elif opset < 10:
                lengths[g.Slice(x, starts=[start], ends=[end], axes=[1])] = length
            else:
                lengths[g.Slice(x, [start], [end], [pick([1, -1])], [step])] = length
        return [g.Neg(list(lengths)[-1]), g.Tanh(pick(list(lengths)))]

    report = tidied(recipe, opset)
    assert report.after.nodes <= report.before.nodes


def split(g, x, axis=0):
    return [g.Squeeze(part, [axis]) for part in g.Split(x, [1, 1, 1], axis=axis, outputs=3)]


def gathered(g, x, axis=0):
    return [g.Gather(x, g.const(index, np.int32), axis=axis) for index in (2, -3, 1)]


def attention(order, take_apart):
    return lambda g: [g.Neg(y) for y in take_apart(g, g.Transpose(g.input("batch", 5, 3, 3, 4), perm=order))]


@pytest.mark.parametrize("take_apart", [split, gathered])
@pytest.mark.parametrize(("order", "transposes"), [([2, 0, 3, 4, 1], 3), ([2, 0, 3, 1, 4], 1), ([2, 4, 3, 1, 0], 1)])
def test_parts_are_transposed_if_that_moves_one_axis_to_the_end(take_apart, order, transposes):
    assert operators(tidied(attention(order, take_apart)).model)["Transpose"] == transposes


@pytest.mark.parametrize(
    "take_apart",
    [
        lambda g, x: [*split(g, x), g.Tanh(x)],
        lambda g, x: [gathered(g, x)[0], gathered(g, x, axis=2)[0]],
        lambda g, x: g.Split(x, [1, 2], outputs=2),
        lambda g, x: [g.Gather(x, [0])],
    ],
    ids=["another reader", "two axes", "wide parts", "an axis that stays"],
)
def test_a_transpose_that_is_not_only_taken_apart_stays(take_apart):
    assert operators(tidied(attention([2, 0, 3, 4, 1], take_apart)).model)["Transpose"] == 1
