"""The properties of each tensor that checking needs, kept by name so that they outlast the graph's edits."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnfold.algebra.dims import Shape
from bnfold.check.runtime import Feeds
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import attribute, op, reads_only_shape, roots, subgraphs, walk
from bnfold.graph.operators import Tag, has, tagged
from bnfold.graph.view import PRECISION_OF

_WIDEST = 8  # how many times its input a tensor of an image model is, roughly and at most
_TOKEN_NUMBERS = 2**17  # what a few tokens grow into


class TensorProperties(NamedTuple):
    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: Shape | None = None
    is_constant: bool = False
    is_packed: bool = False  # it may be a sequence, a map or an optional
    is_data: bool = False  # it depends on the inputs' values, and not only on their shapes
    tolerance: float = 0.0  # the default for the least precise type on the way to it
    is_discontinuous: bool = False  # there is a discontinuous operator on the way to it
    rankings: frozenset[int | None] = frozenset()  # the k of each TopK before it; None for an unknown count
    discontinuous_reader: tuple[str, int] | None = None  # an operator and input index, if one such reads it
    sets_size: bool = False  # see `size_setters`

    @property
    def is_array(self) -> bool:
        """Whether numpy can carry it from one session to the next."""
        return not self.is_packed and (not self.dtype or self.dtype.numpy().isbuiltin == 1)

    def numbers_in(self, samples: Sequence[Feeds]) -> int:
        """About how many numbers it holds in all samples. Dynamic dimensions are judged by the largest input."""
        static = math.prod(dim for dim in self.shape or () if isinstance(dim, int))
        largest = [max(sample.values(), key=np.size, default=np.empty(1)) for sample in samples]
        if self.shape is not None and all(isinstance(dim, int) for dim in self.shape[1:]):
            has_batch = bool(self.shape) and not isinstance(self.shape[0], int)
            return sum(static * (max(each.shape[:1], default=1) if has_batch else 1) for each in largest)
        # Where there are many channels, strides have made the image small.
        return sum(min(static * each.size, max(static, _WIDEST * each.size, _TOKEN_NUMBERS)) for each in largest)


def sources_of(node: ir.Node, model: ir.Model) -> list[ir.Value]:
    """What a node's outputs are made of: its inputs, and the results of its subgraphs or its function."""
    function = model.functions.get(node.op_identifier()) if model.functions else None
    bodies = subgraphs(node) + ([] if function is None else [function.graph])
    return [value for value in (*node.inputs, *(v for body in bodies for v in body.outputs)) if value]


def _is_discontinuous(node: ir.Node, analysis: Analysis) -> bool:
    if op(node) == "Cast":
        return not analysis.info(node.outputs[0]).dtype.is_floating_point()
    return has(node, Tag.DISCONTINUOUS, Tag.RANDOM)


def properties_of(model: ir.Model, analysis: Analysis) -> defaultdict[str, TensorProperties]:
    """The properties of the model's inputs and of all that its nodes compute, in order."""
    found: dict[ir.Value, TensorProperties] = {}

    def stored_or_fed(value: ir.Value) -> TensorProperties:
        info, is_data = analysis.info(value), not value.is_initializer()
        tolerance = _tolerance(info.dtype) * is_data
        return found.setdefault(value, TensorProperties(info.dtype, info.shape, not is_data, False, is_data, tolerance))

    for node in (node for root in reversed(roots(model)) for node in walk(root)):
        sources = [found.get(value) or stored_or_fed(value) for value in sources_of(node, model)]
        read = sources[1:] if reads_only_shape(node, 0) else sources
        data = [source for source in read if source.is_data]
        tolerance = max((source.tolerance for source in data), default=0.0)
        has_jumps = _is_discontinuous(node, analysis)
        is_discontinuous = bool(tolerance and has_jumps) or any(source.is_discontinuous for source in data)
        rankings = frozenset(_ranking(node, analysis)).union(*(source.rankings for source in data))
        is_packed = node.op_type in tagged(Tag.PACKS)  # ZipMap is not in the default domain
        is_packed |= not has(node, Tag.UNPACKS) and any(source.is_packed for source in sources)
        for index, source in enumerate(node.inputs if has_jumps else ()):
            if source and found[source].is_data and found[source].dtype in PRECISION_OF:
                found[source] = found[source]._replace(discontinuous_reader=(node.op_type, index))
        for value in node.outputs:
            info = analysis.info(value)
            found[value] = TensorProperties(
                info.dtype,
                info.shape,
                is_constant=analysis.is_constant(value),
                is_packed=is_packed,
                is_data=bool(data) or has(node, Tag.RANDOM),
                tolerance=max(tolerance, _tolerance(info.dtype)),
                is_discontinuous=is_discontinuous,
                rankings=rankings,
            )
    for value in size_setters(model.graph) & found.keys():
        if found[value].is_data:
            found[value] = found[value]._replace(sets_size=True)
    return defaultdict(TensorProperties, {value.name: properties for value, properties in found.items() if value.name})


def size_setters(graph: ir.Graph) -> set[ir.Value]:
    """The tensors in which large numbers can make a later tensor large, such as the scales of a Resize."""
    waiting: list[ir.Value | None] = []
    for each in walk(graph):
        if op(each) in ("ConstantOfShape", "Loop", "Range"):
            waiting += each.inputs[:1]
        if has(each, Tag.REPEATS, Tag.RESIZE):
            waiting += each.inputs[1:]
    found: set[ir.Value] = set()
    while waiting:
        value = waiting.pop()
        if value is None or value in found:
            continue
        found.add(value)
        node = value.producer()
        # A truth value or an index stays small whatever it is computed from, but a rounded number does not.
        is_bounded = has(node, Tag.COMPARISON) or (has(node, Tag.DISCONTINUOUS) and not has(node, Tag.ELEMENTWISE))
        if node is not None and not is_bounded:
            waiting += (source for index, source in enumerate(node.inputs) if not reads_only_shape(node, index))
    return found


def _tolerance(dtype: ir.DataType) -> float:
    return PRECISION_OF[dtype].tolerance if dtype in PRECISION_OF else 0.0


def _ranking(node: ir.Node, analysis: Analysis) -> list[int | None]:
    if op(node) != "TopK":
        return [None] if op(node) == "NonMaxSuppression" else []
    shape = analysis.shape(node.outputs[0])
    length = shape[attribute(node, "axis", -1) % len(shape)] if shape else None
    return [length if isinstance(length, int) else None]


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise BadInput(f"the tolerance must be a finite number of 0 or more, not {tolerance}")


@dataclass(frozen=True)
class Tolerances:
    properties: Mapping[str, TensorProperties]
    explicit: float | None  # --tolerance
    channel_leeway: float = 1  # a channel may be this many times further off than a whole tensor

    def of(self, tensor: str) -> float:
        default = self.properties[tensor].tolerance or PRECISION_OF[ir.DataType.FLOAT].tolerance
        return default if self.explicit is None else self.explicit

    def is_binding(self, tensor: str) -> bool:
        """Whether rounding is no excuse for missing it. After a discontinuous operator, it always can be."""
        return self.explicit is not None and not self.properties[tensor].is_discontinuous
