"""What checking needs to know about each tensor of a model, noted by name so that it outlasts the graph's edits."""

from collections import defaultdict
from dataclasses import dataclass, replace

import onnx_ir as ir

from bnfold.algebra.dims import Shape
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import attribute, op, operand, reads_only_shape, roots, subgraphs, walk
from bnfold.graph.operators import Tag, has
from bnfold.graph.view import PRECISION_OF

RANDOM = frozenset("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split())
# A rounding error in the input of one of these can change its output altogether.
JUMPS = frozenset(
    """ArgMax ArgMin Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual
    NonMaxSuppression NonZero QuantizeLinear Round Sign TopK""".split()
)
_PACKERS = frozenset("Optional SequenceConstruct SequenceEmpty SequenceInsert SplitToSequence ZipMap".split())
_UNPACKERS = frozenset("ConcatFromSequence OptionalHasElement SequenceAt SequenceLength".split())
# The inputs whose numbers decide how large an operator's output is, or how long it runs.
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}
# Their outputs grow with their inputs, unlike those of the other discontinuous operators.
_ROUNDERS = frozenset({"Ceil", "Floor", "Round"})


@dataclass(frozen=True)
class Traits:
    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: Shape | None = None
    is_constant: bool = False
    is_packed: bool = False  # it may be a sequence, a map or an optional
    is_data: bool = False  # it follows the inputs' numbers, and not only their shapes
    tolerance: float = 0.0  # that of the coarsest type that it was computed through
    jumps: bool = False  # it was computed through one of JUMPS
    rankings: frozenset[int | None] = frozenset()  # how many items each TopK or the like before it picks, if known
    discontinuous_reader: tuple[str, int] | None = None  # such an operator that reads its floats, and as which input
    sets_size: bool = False  # see `size_setters`

    @property
    def is_array(self) -> bool:
        """Whether numpy can carry it from one session to the next."""
        return not self.is_packed and (not self.dtype or self.dtype.numpy().isbuiltin == 1)


def sources_of(node: ir.Node, model: ir.Model) -> list[ir.Value]:
    """What a node's outputs are made of: its inputs, and the results of its subgraphs or its function."""
    function = model.functions.get(node.op_identifier()) if model.functions else None
    bodies = subgraphs(node) + ([] if function is None else [function.graph])
    return [value for value in (*node.inputs, *(v for body in bodies for v in body.outputs)) if value]


def _is_jump(node: ir.Node, analysis: Analysis) -> bool:
    if op(node) == "Cast":
        return not analysis.info(node.outputs[0]).dtype.is_floating_point()
    return op(node) in JUMPS or has(node, Tag.RANDOM)


def traits_of(model: ir.Model, analysis: Analysis) -> defaultdict[str, Traits]:
    """The traits of the model's inputs and of all that its nodes compute, in order."""
    found: dict[ir.Value, Traits] = {}

    def stored_or_fed(value: ir.Value) -> Traits:
        info, is_data = analysis.info(value), not value.is_initializer()
        tolerance = _tolerance(info.dtype) * is_data
        return found.setdefault(value, Traits(info.dtype, info.shape, not is_data, False, is_data, tolerance))

    for node in (node for root in reversed(roots(model)) for node in walk(root)):
        sources = [found.get(value) or stored_or_fed(value) for value in sources_of(node, model)]
        read = sources[1:] if reads_only_shape(node, 0) else sources
        data = [source for source in read if source.is_data]
        tolerance = max((source.tolerance for source in data), default=0.0)
        jumps = any(source.jumps for source in data) or bool(tolerance and _is_jump(node, analysis))
        rankings = frozenset(_ranking(node, analysis)).union(*(source.rankings for source in data))
        is_packed = op(node) in _PACKERS or (op(node) not in _UNPACKERS and any(s.is_packed for s in sources))
        for index, source in enumerate(node.inputs if _is_jump(node, analysis) else ()):
            if source and found[source].is_data and found[source].dtype in PRECISION_OF:
                found[source] = replace(found[source], discontinuous_reader=(node.op_type, index))
        for value in node.outputs:
            info = analysis.info(value)
            found[value] = Traits(
                info.dtype,
                info.shape,
                is_constant=analysis.is_constant(value),
                is_packed=is_packed,
                is_data=bool(data) or has(node, Tag.RANDOM),
                tolerance=max(tolerance, _tolerance(info.dtype)),
                jumps=jumps,
                rankings=rankings,
            )
    for value in size_setters(model.graph) & found.keys():
        if found[value].is_data:
            found[value] = replace(found[value], sets_size=True)
    return defaultdict(Traits, {value.name: traits for value, traits in found.items() if value.name})


def size_setters(graph: ir.Graph) -> set[ir.Value]:
    """The tensors in which large numbers can make a later tensor large, such as the scales of a Resize."""
    waiting = [operand(node, index) for node in walk(graph) for index in _SIZE_INPUTS.get(op(node), ())]
    found: set[ir.Value] = set()
    while waiting:
        value = waiting.pop()
        if value is None or value in found:
            continue
        found.add(value)
        node = value.producer()
        if node is not None and (op(node) not in JUMPS or op(node) in _ROUNDERS):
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
