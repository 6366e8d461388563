"""Random graphs with what exporters leave behind: shape arithmetic, transposes, idle nodes and repetition."""

import math
import random
from typing import NamedTuple

import numpy as np
from graphs import Builder
from onnx import TensorProto

BATCH, WIDTH = 11, 13  # they stand for the open sizes, which are the only ones that they divide


class Tensor(NamedTuple):
    name: str
    dims: tuple


def is_open(dim):
    return not (dim % BATCH and dim % WIDTH)


class Untidy:
    def __init__(self, seed):
        self.g, self.random = Builder(seed), random.Random(seed)
        self.pick = self.random.choice
        dims = (self.pick([BATCH, BATCH, 1]), 4, self.pick([1, 4]), self.pick([4, WIDTH]))
        self.tensors = [Tensor(self.g.input(*({BATCH: "batch", WIDTH: "width"}.get(d, d) for d in dims)), dims)]

    def model(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")] + [self.add_transpose] * 3
        for _ in range(self.random.randint(4, 18)):
            x = self.tensors[-1] if self.random.random() < 0.75 else self.pick(self.tensors)
            if made := self.pick(steps)(x):
                self.tensors.append(Tensor(*made))
        outputs = dict.fromkeys([self.tensors[-1], self.pick(self.tensors[1:] or self.tensors)])
        return self.g.model([self.g.info(y.name, [None] * len(y.dims)) for y in outputs])

    def like(self, x):
        return self.pick([y for y in self.tensors if y.dims == x.dims]).name

    def size(self, x, axis):
        """One of a tensor's sizes, as a vector."""
        g, shape = self.g, self.g.Shape(x.name)
        return self.pick(
            [
                lambda: g.Unsqueeze(g.Gather(shape, g.const(axis, np.int64)), [0]),
                lambda: g.Cast(g.Slice(g.Cast(shape, to=TensorProto.INT32), [axis], [axis + 1]), to=TensorProto.INT64),
                lambda: g.Div(g.Mul(g.Shape(x.name, start=axis, end=axis + 1), [6]), [6]),
                lambda: g.Sub(g.Add(g.Gather(shape, [axis]), [2]), [2]),
            ]
        )()

    def add_transpose(self, x):
        order = self.random.sample(range(len(x.dims)), len(x.dims))
        order = self.pick([[0, 2, 3, 1], [0, 3, 1, 2], order]) if len(order) == 4 else order
        return self.g.Transpose(x.name, perm=order), tuple(x.dims[axis] for axis in order)

    def add_other_layout(self, x):
        g, order = self.g, self.random.sample(range(len(x.dims)), len(x.dims))
        for name in (x.name, self.like(x)):
            self.tensors.append(Tensor(g.Transpose(name, perm=order), tuple(x.dims[axis] for axis in order)))
        for _ in range(self.random.randint(1, 4)):
            self.tensors.append(Tensor(*self.add_elementwise(self.tensors[-1])))
        return g.Transpose(self.tensors[-1].name, perm=np.argsort(order).tolist()), x.dims

    def add_elementwise(self, x):
        g, last = self.g, 1 if is_open(x.dims[-1]) else x.dims[-1]
        return self.pick(
            [
                lambda: g.Tanh(x.name),
                lambda: g.Add(x.name, self.like(x)),
                lambda: g.Max(self.like(x), x.name),
                lambda: g.Mul(x.name, g.positive(last)),
                lambda: g.PRelu(x.name, self.pick([g.normal(last), np.full(last, 0.25)])),
                lambda: g.Softmax(x.name, axis=self.random.randrange(len(x.dims))),
                lambda: g.Sub(g.Sigmoid(x.name), g.Mul(g.Sigmoid(x.name), 0.5)),
                lambda: g.Div(g.Mul(x.name, g.Clip(g.Add(x.name, 3.0), 0.0, 6.0)), self.pick([6.0, 5.0])),
                lambda: g.Mul(g.Clip(g.Add(x.name, 3.0), 0.0, 6.0), 1 / 6),
            ]
        )(), x.dims

    def add_concat(self, x):
        axis = self.random.randrange(len(x.dims))
        dims = (*x.dims[:axis], 2 * x.dims[axis], *x.dims[axis + 1 :])
        return self.g.Concat(x.name, self.like(x), axis=axis), dims

    def add_view(self, x):
        g, axis = self.g, self.random.randrange(len(x.dims))
        sizes = [self.size(x, each) for each in range(len(x.dims))]
        if axis + 1 < len(x.dims) > 2:
            sizes[axis : axis + 2] = [self.pick([[-1], g.Mul(*sizes[axis : axis + 2])])]
            dims = (*x.dims[:axis], math.prod(x.dims[axis : axis + 2]), *x.dims[axis + 2 :])
        else:
            sizes[axis:axis], dims = [[1]], (*x.dims[:axis], 1, *x.dims[axis:])
        return g.Reshape(x.name, g.Concat(*sizes, axis=0)), dims

    def add_slice(self, x):
        if is_open(length := x.dims[axis := self.random.randrange(len(x.dims))]) or length < 2:
            return None
        y = self.g.Slice(x.name, *self.pick([([1], [99], [axis], [2]), ([-2], [-99], [axis], [-2])]))
        return y, (*x.dims[:axis], length // 2, *x.dims[axis + 1 :])

    def add_squeeze(self, x):
        if 1 in x.dims and len(x.dims) > 2:
            axis = x.dims.index(1)
            return self.g.Squeeze(x.name, [axis]), x.dims[:axis] + x.dims[axis + 1 :]
        return self.g.Unsqueeze(x.name, [1]), (x.dims[0], 1, *x.dims[1:])

    def add_expansion(self, x):
        """As PyTorch exports `expand`."""
        g = self.g
        target = g.Concat(self.size(x, 0), [-1] * (len(x.dims) - 1), axis=0)
        target = g.Where(g.Equal(target, [-1]), [1], target)
        return g.Add(x.name, g.Expand(np.full([1] * len(x.dims), 0.5), target)), x.dims

    def add_idle(self, x):
        g = self.g
        return self.pick(
            [
                lambda: g.Identity(x.name),
                lambda: g.Dropout(x.name),
                lambda: g.Cast(g.Cast(x.name, to=TensorProto.DOUBLE), to=TensorProto.FLOAT),
                lambda: g.Reshape(g.Flatten(x.name), g.Shape(x.name)),
                lambda: g.Slice(x.name, [0], self.size(x, 0), [0]),
                lambda: g.Slice(x.name, [-1], [-(2**62)], [0], [-1]),
                lambda: g.Pad(x.name, self.pick([[0, 0], [1, -1]]), "", [1]),
                lambda: g.Concat(x.name, axis=0),
            ]
        )(), x.dims

    def add_branch(self, x):
        g, axis = self.g, self.random.randrange(len(x.dims))
        bodies = (g.body(lambda: self.pick([self.add_idle, self.add_elementwise])(x)[0]) for _ in range(2))
        condition = g.Equal(self.size(x, axis), [4])
        return g.If(condition, **dict(zip(("then_branch", "else_branch"), bodies, strict=True))), x.dims

    def add_layer(self, x):
        if len(x.dims) != 4 or x.dims[1] != 4:
            return None
        g = self.g
        weight = self.pick(
            [
                lambda: g.const(np.eye(4)[::-1].reshape(4, 4, 1, 1)),
                lambda: g.Div(v := g.const(g.normal(4, 4, 1, 1)), g.ReduceL2(v, [1, 2, 3])),
                lambda: g.Transpose(g.normal(1, 1, 4, 4)),
            ]
        )()
        return g.bn(g.Conv(x.name, weight), 4), x.dims


class Awkward(Untidy):
    """Also has nodes that are rare, and that a rewrite could easily trip over."""

    def add_omitted_output(self, x):
        """The statistics of a tensor or of a constant, of which the first is left out."""
        g = self.g
        source = self.pick([x.name, g.const(g.normal(*[1] * len(x.dims[1:]), 4))])
        *_, deviation = outputs = g.LayerNormalization(source, np.ones(1), epsilon=0.5, outputs=3)
        g.nodes[-1].output[:] = [outputs[0], "", deviation]
        return g.Add(x.name, deviation), x.dims

    def add_loop(self, x):
        """Its body reads a tensor from outside, and calls its own input by the name of another."""
        g, own = self.g, self.pick(self.tensors).name
        outer = self.pick([y.name for y in self.tensors if y.dims == x.dims])
        inputs = [g.info("step", [], np.int64), g.info("go", [], bool), g.info(own, [None] * len(x.dims))]
        body = g.body(lambda: [g.info(g.Identity("go"), [], bool), g.Add(g.Tanh(own), outer)], inputs)
        return g.Reshape(g.Loop(g.const(2, np.int64), "", x.name, body=body), g.Shape(x.name)), x.dims


def untidy_model(seed):
    return Untidy(seed).model()
