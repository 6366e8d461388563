"""Small faults of many kinds, planted one at a time in varied graphs. `pytest -s` prints the share that is caught."""

import os
from collections import Counter

import numpy as np
import pytest
from graphs import Builder, session

import bnfold

GRAPHS = int(os.environ.get("BNFOLD_PLANTED_GRAPHS", 2))
CHANNEL_FAULT = {np.float32: 1.01, np.float16: 1.2}


class Planter:
    """Builds the graph of a seed. `either` marks a place for a fault, and the place numbered `faulty` gets it."""

    def __init__(self, seed, dtype, faulty=None):
        self.g, self.faulty, self.kinds = Builder(seed, dtype), faulty, []
        g = self.g
        x = self.pick([self.as_it_is, self.pixels])(g.input("batch", 6, "height", 16))
        for _ in range(4):
            x = self.pick([self.conv, self.conv, self.pool, self.activation, self.residual, self.gate, self.branch])(x)
        y = self.pick([self.classifier, self.detector, self.spectrum, self.mask])(x)
        self.model = g.model(g.Identity(y))

    def pick(self, choices):
        return choices[self.g.rng.integers(len(choices))]

    def either(self, kind, right, wrong):
        self.kinds.append(kind)
        return wrong if len(self.kinds) - 1 == self.faulty else right

    def channel(self, values):
        wrong = values.copy()
        wrong[self.g.rng.integers(len(values))] *= CHANNEL_FAULT[self.g.dtype]
        return self.either("channel", values, wrong)

    def as_it_is(self, x):
        return x

    def pixels(self, x):
        mean = 120 + 20 * self.g.normal(6, 1, 1)
        x = self.g.Sub(x, self.either("constant", mean, mean[::-1]))
        return self.g.Div(x, self.either("constant", 58.0, 64.0))

    def conv(self, x):
        g, (stride, pads) = self.g, self.pick([(1, [1, 1, 1, 1]), (2, [0, 0, 1, 1])])
        right = {"pads": pads} if stride == 1 else {"auto_pad": "SAME_UPPER"}
        padding = self.either("attribute", right, {"pads": [2, 1, 0, 1] if stride == 1 else pads})
        x = g.Conv(x, self.channel(g.normal(6, 6, 3, 3) / 3), strides=[stride] * 2, **padding)
        return g.bn(x, variance=g.positive(6) / 2, epsilon=self.either("attribute", 1e-5, (CHANNEL_FAULT[g.dtype] - 1)))

    def pool(self, x):
        if self.pick([True, False]):
            return self.g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=self.either("attribute", 0, 1))
        counting = self.either("attribute", 0, 1)
        return self.g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counting)

    def activation(self, x):
        if self.pick([True, False]):
            return self.g.LeakyRelu(x, alpha=self.either("attribute", 0.1, 0.2))
        return self.g.Clip(x, self.either("constant", -1.0, -0.8), 6.0)

    def residual(self, x):
        y = self.g.Conv(self.g.Relu(x), self.channel(self.g.normal(6, 6, 1, 1)))
        return self.g.Add(y, self.either("branch", x, self.g.Relu(x)))

    def gate(self, x):
        means = self.g.GlobalAveragePool(x)
        return self.g.Mul(x, self.g.HardSigmoid(means, beta=self.either("attribute", 0.5, 0.4)))

    def branch(self, x):
        g, rate = self.g, self.either("constant", 16000, 8000)
        is_taken = g.Equal("x1" if g.inputs[1:] else g.input(dtype=np.int64), g.const(rate, np.int64))
        weights = [g.normal(6, 6, 1, 1) for _ in range(2)]
        then, otherwise = (g.body(lambda w=w: g.Conv(x, self.either("branch", w, w[:, ::-1]))) for w in weights)
        return g.If(is_taken, then_branch=then, else_branch=otherwise)

    def features(self, x):
        return self.g.Flatten(self.g.GlobalMaxPool(x))

    def classifier(self, x):
        logits = self.g.Gemm(self.features(x), self.channel(self.g.normal(6, 6)), self.g.normal(6), transB=1)
        return self.g.Softmax(logits, axis=self.either("attribute", 1, 0))

    def detector(self, x):
        g, x, weight = self.g, self.features(x), self.g.normal(6, 6)
        scores = g.Sigmoid(g.Gemm(x, self.either("channel", weight, weight[:, [0, 1, 2, 3, 5, 4]]), np.full(6, -7.0)))
        return g.Concat(g.Mul(g.Sigmoid(g.dense(x)), self.either("constant", 640.0, 608.0)), scores, axis=1)

    def spectrum(self, x):
        return self.g.Log(self.g.Add(self.g.Relu(self.g.pointwise(x)), self.either("constant", 1e-5, 1e-4)))

    def mask(self, x):
        logits = self.g.Conv(x, self.channel(self.g.normal(6, 6, 1, 1)))
        return self.g.Greater(logits, self.either("constant", 0.0, 0.1))


def largest_effect(model, faulty):
    """How far the fault moves any channel of the output, by onnxruntime alone and on many more samples."""
    sessions, rng, effect = (session(model), session(faulty)), np.random.default_rng(0), 0.0
    for size, scale in np.ndindex(8, 3):
        image = rng.normal(*[(0, 1), (120, 60), (0.5, 0.3)][scale], (4, 6, 30 + size, 16))
        feeds = {arg.name: np.array(rng.choice([8000, 16000])) for arg in sessions[0].get_inputs()}
        feeds["x0"] = image.astype(np.float16 if "16" in sessions[0].get_inputs()[0].type else np.float32)
        want, got = (each.run(None, feeds)[0].astype(np.float64).swapaxes(0, 1) for each in sessions)
        if want.shape != got.shape:
            return np.inf
        effect = max(
            effect, *(np.abs(a - b).max() / max(np.abs(a).max(), 1e-3) for a, b in zip(want, got, strict=True))
        )
    return effect


@pytest.mark.parametrize("dtype", CHANNEL_FAULT)
def test_planted_faults_are_caught_and_correct_folds_are_not(dtype):
    planted, caught, missed = Counter(), Counter(), {}
    for seed in range(dtype == np.float16, 2 * GRAPHS, 2):
        sound = Planter(seed, dtype)
        folded = bnfold.fold(sound.model)
        assert not any("left out" in note for note in folded.notes), seed
        assert bnfold.verify(sound.model, folded.model).verdict != "different", seed
        for place, kind in enumerate(sound.kinds):
            faulty = Planter(seed, dtype, place).model
            planted[kind] += 1
            if bnfold.verify(sound.model, faulty).verdict == "different":
                caught[kind] += 1
            else:
                missed[seed, place, kind] = largest_effect(sound.model, faulty)
    print(f"\n{dtype.__name__}: caught {caught.total()} of {planted.total()}; the effect of each miss: {missed}")
    assert len(planted) == 4
    # What is missed hardly shows in the output at all.
    assert max(missed.values(), default=0) < {np.float32: 3e-4, np.float16: 3e-2}[dtype]
