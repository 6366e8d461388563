"""Random graphs from every operator that has a rule, and from some that have none."""

import math
from typing import NamedTuple

import numpy as np
from graphs import BN, Builder
from onnx import TensorProto, numpy_helper


class Tensor(NamedTuple):
    name: str
    dims: tuple  # without the batch axis, which is open

    @property
    def rank(self):
        return len(self.dims) + 1


class Grower:
    """Each `add_*` method extends the graph from a tensor, or returns None where it does not apply."""

    def __init__(self, seed):
        self.g = Builder(seed, opset=19)
        self.rng = self.g.rng
        dims = self.pick([(4, 4, 4), (4, 6, 5), (4, 4), (4,), (8, 4, 4)])
        self.pool = [Tensor(self.g.input("batch", *dims), dims)]

    def grow(self, steps):
        adders = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        adders += [self.add_batchnorm] * 7 + [self.add_conv, self.add_dense] * 4 + [self.add_sum, self.add_branches] * 2
        while len(self.pool) < steps:
            x = self.pool[-1] if self.chance(0.8) else self.pick(self.pool)
            if (result := self.pick(adders)(x)) and math.prod(result[1]) <= 2000:
                self.pool.append(Tensor(result[0], tuple(map(int, result[1]))))
        read = {name for node in self.g.nodes for name in node.input}
        ends = [name for node in self.g.nodes for name in node.output if name not in read]
        ends += [x.name for x in self.pool[1:] if x.name in read and self.chance(0.03)]
        return self.g.model([self.g.Tanh(name) if self.chance(0.3) else name for name in ends])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, p):
        return self.rng.random() < p

    def axis(self, x):
        """Any axis but the batch's, and a way to write it."""
        axis = self.pick([1, 1, *range(1, x.rank)])
        return axis, self.pick([axis, axis - x.rank])

    def signed(self, *shape):
        return self.g.positive(*shape) * self.rng.choice([1, self.pick([1, -1])], shape)

    def like(self, x, ignoring=None):
        matches = [
            y for y in self.pool if _without(y.dims, ignoring) == _without(x.dims, ignoring) and y.rank == x.rank
        ]
        return self.pick(matches)

    def add_batchnorm(self, x):
        return self.g.bn(x.name, x.dims[0], self.signed(x.dims[0]), epsilon=self.pick([1e-5, 0.3])), x.dims

    def add_constant(self, x):
        axis, _ = self.axis(x)
        shape = self.pick([(), (1,), x.dims, *[(x.dims[axis - 1],) + (1,) * (x.rank - 1 - axis)] * 3])
        kind, operands = self.pick(["Add", "Sub", "Mul", "Div"]), [x.name, self.signed(*shape)]
        return getattr(self.g, kind)(*operands[:: 1 if kind == "Div" else self.pick([1, -1])]), x.dims

    def add_conv(self, x):
        if x.rank < 3:
            return None
        channels, *sizes = x.dims
        group = self.pick([n for n in (1, 1, 2, channels) if channels % n == 0])
        outs = self.pick([channels, 2 * group])
        kernel, stride, dilation = [self.pick([1, 1, 2, 3]) for _ in sizes], self.pick([1, 1, 2]), self.pick([1, 1, 2])
        settings = {"strides": [stride] * len(sizes), "group": group}
        if self.chance(0.15):
            settings["auto_pad"] = self.pick(["SAME_UPPER", "SAME_LOWER"])
            sizes = [-(-n // stride) for n in sizes]
        else:
            pads = self.pick([np.zeros((2, len(sizes)), int), self.rng.integers(0, 2, (2, len(sizes)))])
            settings |= {"pads": pads.ravel().tolist(), "dilations": [dilation] * len(sizes)}
            sizes = (np.array(sizes) + pads.sum(0) - (np.array(kernel) - 1) * dilation - 1) // stride + 1
        return min(sizes) > 0 and (
            self.g.conv(x.name, kernel, channels, outs, self.chance(0.5), **settings),
            (outs, *sizes),
        )

    def add_conv_transpose(self, x):
        if x.rank != 4 or math.prod(x.dims) > 200:
            return None
        k, group = self.pick([1, 2]), self.pick([n for n in (1, 2) if x.dims[0] % n == 0])
        y = self.g.ConvTranspose(x.name, self.g.normal(x.dims[0], 2, k, k), strides=[k, k], group=group)
        return y, (2 * group, x.dims[1] * k, x.dims[2] * k)

    def add_dense(self, x):
        g, ins = self.g, x.dims[-1]
        outs = self.pick([4, min(ins, 8)])
        weight = g.normal(ins, outs) * 2 / math.sqrt(ins)
        if x.rank == 2 and self.chance(0.7):
            flip, bias = self.pick([0, 1]), self.pick([[], [g.normal(outs)], [g.normal()]])
            return g.Gemm(x.name, weight.T if flip else weight, *bias, transB=flip, alpha=0.7, beta=1.5), (outs,)
        y = g.MatMul(x.name, weight)
        return g.Add(y, g.normal(outs)) if self.chance(0.5) else y, (*x.dims[:-1], outs)

    def add_branches(self, x):
        g, channels, spatial = self.g, x.dims[0], x.rank - 2
        group, terms = self.pick([1, channels]), []
        for _ in range(self.pick([2, 3, 4])):
            y = x.name
            for _ in range(self.pick([0, 1, 1, 1, 2])):
                kernel, dilation = [self.pick([1, 1, 3]) for _ in range(spatial)], self.pick([1, 1, 1, 2])
                pads = [k // 2 * dilation for k in kernel] * 2
                if not spatial:
                    y = g.dense(y, channels, channels) if channels <= 16 else y
                elif self.chance(0.15):
                    pads = [k // 2 for k in kernel] * 2
                    y = g.AveragePool(y, kernel_shape=kernel, pads=pads, count_include_pad=self.pick([0, 1]))
                else:
                    settings = {"pads": pads, "dilations": [dilation] * spatial, "group": self.pick([group, channels])}
                    y = g.conv(y, kernel, channels, channels, self.chance(0.3), **settings)
            terms.append(g.bn(y, channels, self.signed(channels)) if self.chance(0.7) else y)
        terms += [self.like(x).name] if self.chance(0.3) else []
        self.rng.shuffle(terms)
        if self.chance(0.2):
            return g.Sum(*terms), x.dims
        total = g.Add(*terms[:2])
        for term in terms[2:]:
            total = self.pick([g.Add, g.Sub])(*[total, term][:: self.pick([1, -1])])
        return total, x.dims

    def add_sum(self, x):
        other = self.like(x)
        kind = self.pick(["Add", "Add", "Sum", "Mul"] + ["Sub"] * (other != x))
        return getattr(self.g, kind)(*[x.name, other.name][:: self.pick([1, -1])]), x.dims

    def add_broadcast(self, x):
        mean = self.g.ReduceMean(self.like(x).name, [self.axis(x)[1]])
        if self.chance(0.3):
            return self.g.Div(x.name, self.g.Exp(self.g.Tanh(mean))), x.dims
        return self.pick([self.g.Add, self.g.Mul])(x.name, mean), x.dims

    def add_elementwise(self, x):
        kind = self.pick(
            [
                "Relu",
                "Relu",
                "Relu",
                "LeakyRelu",
                "PRelu",
                "Identity",
                "Dropout",
                "Cast",
                "Neg",
                "Tanh",
                "Abs",
                "Softplus",
            ]
        )
        if self.chance(0.08):
            return self.g.CastLike(x.name, self.pick(self.pool).name), x.dims
        extra, settings = [self.g.normal(1)] * (kind == "PRelu"), {"to": TensorProto.FLOAT} if kind == "Cast" else {}
        return getattr(self.g, kind)(x.name, *extra, **settings), x.dims

    def add_normalization(self, x):
        if x.rank == 4 and math.prod(x.dims[1:]) > 8 and self.chance(0.5):
            return self.g.InstanceNormalization(x.name, *[self.signed(x.dims[0])] * 2, epsilon=0.5), x.dims
        parameters = [self.signed(x.dims[-1])] * self.pick([1, 2])
        return self.g.LayerNormalization(x.name, *parameters, epsilon=0.5), x.dims

    def add_transpose(self, x):
        order = self.rng.permutation(x.rank - 1)
        return self.g.Transpose(x.name, perm=[0, *(order + 1).tolist()]), np.take(x.dims, order)

    def add_reshape(self, x):
        g, size = self.g, math.prod(x.dims)
        first = self.pick([n for n in range(1, 17) if size % n == 0])
        second = self.pick([n for n in range(1, 9) if size // first % n == 0])
        dims = self.pick([(first, size // first), (first, second, size // first // second), self.pick(self.pool).dims])
        if math.prod(dims) != size:
            return g.Flatten(x.name), (size,)
        computed = self.chance(0.3) and g.Concat(g.Shape(x.name, end=1), [*dims[:-1], -1], axis=0)
        return g.Reshape(x.name, computed or [self.pick([0, -1]), *dims]), dims

    def add_batchnorm_over_tokens(self, x):
        g = self.g
        y = g.bn(g.Flatten(x.name, axis=-1), x.dims[-1], self.signed(x.dims[-1]))
        return g.Reshape(y, g.Shape(x.name) if self.chance(0.5) else [-1, *x.dims]), x.dims

    def add_unit_axis(self, x):
        if 1 in x.dims and x.rank > 2:
            return self.g.Squeeze(x.name, [x.dims.index(1) + 1]), _without(x.dims, x.dims.index(1) + 1)
        axis = self.pick(range(1, x.rank + 1))
        return x.rank < 4 and (self.g.Unsqueeze(x.name, [axis]), np.insert(x.dims, axis - 1, 1))

    def add_concat(self, x):
        axis, written = self.axis(x)
        parts = [x, *(self.like(x, axis) for _ in range(self.pick([1, 2])))][:: self.pick([1, -1])]
        length = sum(part.dims[axis - 1] for part in parts)
        return length <= 24 and (
            self.g.Concat(*(part.name for part in parts), axis=written),
            _with(x.dims, axis, length),
        )

    def add_selection(self, x):
        g, (axis, written) = self.g, self.axis(x)
        if (n := x.dims[axis - 1]) < 2:
            return None
        match self.pick(["Split", "Slice", "Gather", "index"]):
            case "Split":
                first, second = g.Split(x.name, [1, n - 1], axis=written, outputs=2)
                self.pool.append(Tensor(first, _with(x.dims, axis, 1)))
                return second, _with(x.dims, axis, n - 1)
            case "Slice":
                start, end, step = self.pick([(1, 99, 1), (0, -1, 2), (-1, -99, -1)])
                return g.Slice(x.name, [start], [end], [written], [step]), _with(
                    x.dims, axis, len(range(n)[start:end:step])
                )
            case "Gather":
                return g.Gather(x.name, self.rng.integers(-n, n, 3).tolist(), axis=written), _with(x.dims, axis, 3)
        return x.rank > 2 and (g.Gather(x.name, g.const(-1, np.int64), axis=written), _without(x.dims, axis))

    def add_pad(self, x):
        axis, _ = self.axis(x)
        pads = np.zeros((2, x.rank), int)
        pads[:, axis] = 1, self.pick([0, 1])
        fill = self.pick([[], [], [0.0], [0.5]])
        y = self.g.Pad(x.name, pads.ravel().tolist(), *fill, mode=self.pick(["constant", "constant", "edge"]))
        return y, _with(x.dims, axis, x.dims[axis - 1] + pads.sum())

    def add_pool(self, x):
        if x.rank < 3 or min(x.dims[1:]) < 2:
            return None
        kind, spatial, pad = self.pick(["AveragePool", "MaxPool"]), x.rank - 2, self.pick([0, 1])
        if self.chance(0.3):
            return getattr(self.g, f"Global{kind}")(x.name), (x.dims[0], *[1] * spatial)
        settings = {"count_include_pad": self.pick([0, 1])} if kind == "AveragePool" else {}
        y = getattr(self.g, kind)(x.name, kernel_shape=[2] * spatial, pads=[pad] * 2 * spatial, **settings)
        return y, (x.dims[0], *(n - 1 + 2 * pad for n in x.dims[1:]))

    def add_reduction(self, x):
        (axis, written), keep = self.axis(x), self.pick([0, 1]) or x.rank == 2
        kind = self.pick(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"])
        y = getattr(self.g, kind)(x.name, [written], keepdims=int(keep))
        return y, _with(x.dims, axis, 1) if keep else _without(x.dims, axis)

    def add_upsampling(self, x):
        if x.rank != 4 or math.prod(x.dims) > 300:
            return None
        channels, height, width = x.dims
        if channels % 4 == 0 and self.chance(0.5):
            y = self.g.DepthToSpace(x.name, blocksize=2, mode=self.pick(["DCR", "CRD"]))
            return y, (channels // 4, 2 * height, 2 * width)
        if height % 2 == width % 2 == 0 and channels <= 6 and self.chance(0.5):
            return self.g.SpaceToDepth(x.name, blocksize=2), (4 * channels, height // 2, width // 2)
        y = self.g.Resize(x.name, "", [1.0, 1.0, 2.0, 1.1], mode=self.pick(["nearest", "linear", "cubic"]))
        return y, (channels, 2 * height, int(width * 1.1))


def _with(dims, axis, length):
    return (*dims[: axis - 1], length, *dims[axis:])


def _without(dims, axis):
    return dims if axis is None else dims[: axis - 1] + dims[axis:]


def random_model(seed):
    return Grower(seed).grow(4 + seed % 16)


def model_with_dead_channels(seed):
    """Starts and ends with layers, so that nothing else pins the channels, and has slices of its weights zeroed."""
    grower = Grower(seed)
    g, rng = grower.g, grower.rng

    def layer(x):
        name, dims = (x.rank > 2 and grower.add_conv(x)) or grower.add_dense(x)
        return Tensor(name, tuple(map(int, dims)))

    grower.pool = [layer(grower.pool[0]) for _ in range(2)]
    if (x := grower.pool[-1]).rank == 4 and seed % 2:  # a 1x1 layer after a Resize, or before a pool
        y = Tensor(*(grower.chance(0.5) and grower.add_upsampling(x)) or x)
        y = Tensor(g.pointwise(y.name, ins=y.dims[0], outs=4), (4, *y.dims[1:]))
        grower.pool.append(Tensor(*(grower.chance(0.5) and grower.add_pool(y)) or y))
    model = grower.grow(4 + seed % 8)
    dims = dict(grower.pool)
    model = g.model(
        [layer(Tensor(y.name, dims[y.name])).name if y.name in dims else y.name for y in model.graph.output]
    )
    divisors = {node.input[1] for node in g.nodes if node.op_type == "Div"}
    variances = {node.input[4] for node in g.nodes if node.op_type == BN}
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor).copy()
        is_scales = any(tensor.name in node.input for node in g.nodes if node.op_type == "Resize")
        if array.dtype == np.float32 and array.ndim and not is_scales and tensor.name not in divisors | variances:
            rows = array.swapaxes(0, rng.integers(min(array.ndim, 2)))
            rows[np.resize(rng.permutation([True, False, rng.random() < 0.5, False]), len(rows))] *= grower.pick(
                [0, 0, 1e-25, 1]
            )
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model
