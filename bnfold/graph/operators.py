"""The one table of operator properties. To teach bnfold an operator, give it a line here.

An operator without a line is left as it is, and nothing is moved across it.
"""

from enum import IntEnum, auto
from functools import cache

import onnx_ir as ir


class Tag(IntEnum):
    # What it computes
    ELEMENTWISE = auto()  # each result depends only on the operands at its own position, with broadcasting
    ARITHMETIC = auto()  # +, -, * or /, which with a constant is an affine transform
    SUM = auto()  # adds or subtracts its inputs
    SCALE = auto()  # multiplies or divides them
    COMPARISON = auto()
    RECTIFIER = auto()  # an activation with f(s * x) = s * f(x) for every s >= 0
    GATE = auto()  # a bounded activation, as the f of SiLU's or GELU's x * f(x)
    LAYER = auto()  # linear, with its weights as the second input
    RECURRENT = auto()
    POOL = auto()  # the average or the maximum of a window
    REDUCTION = auto()  # reduces over `axes`, with f(s * x) = s * f(x) for s >= 0: sum, mean, min, max
    REDUCES = auto()  # any other reduction; no transform is moved across it
    RESIZE = auto()
    QUANTIZATION = auto()
    RANDOM = auto()  # its results differ from run to run
    # How it moves data
    RESHAPE = auto()  # the same numbers in the same order
    CAST = auto()
    LAYOUT = auto()  # outputs each element of its first input once, perhaps reordered or cast
    COPIES = auto()  # outputs only elements of its first input, each any number of times
    GATHERS = auto()  # by the indices or the mask in its second input
    REPEATS = auto()  # its result may hold far more numbers than its inputs
    SELECTS = auto()  # the size of its result follows from its inputs' values, and is at most theirs
    PACKS = auto()  # outputs a sequence, a map or an optional
    UNPACKS = auto()  # takes one, and gives a tensor
    # What holds for it
    COMMUTATIVE = auto()
    VARIADIC = auto()  # takes any number of inputs, and is a no-op on one
    MONOTONIC = auto()  # piecewise monotonic in each operand, between _TURNING_POINTS in channels/crossings.py
    CHANNELS_FIRST = auto()  # its input has the channels on axis 1
    BATCH_FIRST = auto()  # axis 0 of its first input is a batch axis, whose samples stay independent
    ON_SHAPES = auto()  # symbolic shape inference can evaluate it
    KEEPS_GRID = auto()  # it only selects among its input values, so in int8 it keeps their scale and zero point
    # How it treats rounding errors
    ROUNDS = auto()  # its result is rounded
    ACCUMULATES = auto()  # it rounds each term of a sum, which matters where terms cancel
    COMPRESSES = auto()  # it can hide a large error in its input, so that input is compared too
    DISCONTINUOUS = auto()  # the least error in its input can change its result altogether


_TABLE = """
Abs                     elementwise monotonic
Acos                    elementwise
Acosh                   elementwise
Add                     elementwise arithmetic sum commutative monotonic on_shapes rounds
And                     elementwise commutative
ArgMax                  discontinuous reduces
ArgMin                  discontinuous reduces
Asin                    elementwise
Asinh                   elementwise
Atan                    elementwise
Atanh                   elementwise
AveragePool             pool accumulates batch_first
BatchNormalization      channels_first accumulates
Bernoulli               random
BitShift                elementwise
BitwiseAnd              elementwise
BitwiseNot              elementwise
BitwiseOr               elementwise
BitwiseXor              elementwise
Cast                    elementwise cast layout copies
CastLike                cast layout
Ceil                    elementwise discontinuous
Celu                    elementwise monotonic
Clip                    elementwise gate monotonic compresses
Col2Im                  batch_first
Compress                gathers selects
Concat                  variadic keeps_grid
ConcatFromSequence      unpacks
ConstantOfShape         repeats
Conv                    layer channels_first accumulates batch_first
ConvInteger             batch_first
ConvTranspose           layer channels_first accumulates batch_first
Cos                     elementwise rounds
Cosh                    elementwise
CumSum                  accumulates
DepthToSpace            batch_first
DequantizeLinear        quantization
Div                     elementwise arithmetic scale monotonic on_shapes rounds
DynamicQuantizeLinear   quantization discontinuous
Einsum                  accumulates
Elu                     elementwise monotonic
Equal                   elementwise comparison commutative on_shapes discontinuous
Erf                     elementwise gate monotonic rounds
Exp                     elementwise rounds compresses
Expand                  copies repeats
EyeLike                 repeats
Flatten                 reshape layout copies keeps_grid
Floor                   elementwise discontinuous
Gather                  copies gathers
GatherElements          gathers
GatherND                gathers
Gelu                    elementwise monotonic
Gemm                    layer accumulates
GlobalAveragePool       pool accumulates batch_first
GlobalLpPool            batch_first
GlobalMaxPool           pool batch_first
Greater                 elementwise comparison discontinuous
GreaterOrEqual          elementwise comparison discontinuous
GroupNormalization      accumulates batch_first
GRU                     recurrent accumulates
Hardmax                 discontinuous
HardSigmoid             elementwise gate monotonic compresses
HardSwish               elementwise monotonic
Identity                elementwise layout copies
InstanceNormalization   channels_first accumulates batch_first
IsInf                   elementwise
IsNaN                   elementwise
LayerNormalization      accumulates
LeakyRelu               elementwise rectifier monotonic
Less                    elementwise comparison discontinuous
LessOrEqual             elementwise comparison discontinuous
Log                     elementwise rounds compresses
LogSoftmax              compresses
LpPool                  batch_first
LRN                     batch_first
LSTM                    recurrent accumulates
MatMul                  layer accumulates
Max                     elementwise variadic monotonic on_shapes
MaxPool                 pool keeps_grid batch_first
Mean                    elementwise variadic monotonic
Min                     elementwise variadic monotonic on_shapes
Mish                    elementwise monotonic
Mod                     on_shapes elementwise
Mul                     elementwise arithmetic scale commutative monotonic on_shapes rounds
Multinomial             random
Neg                     elementwise
NonMaxSuppression       discontinuous
NonZero                 selects discontinuous
Not                     elementwise
OneHot                  repeats
Optional                packs
OptionalHasElement      unpacks
Or                      elementwise commutative
Pad                     repeats
Pow                     elementwise monotonic rounds
PRelu                   elementwise rectifier monotonic
QLinearConv             batch_first
QuantizeLinear          quantization discontinuous
RandomNormal            random
RandomNormalLike        random
RandomUniform           random
RandomUniformLike       random
Range                   repeats
Reciprocal              elementwise
ReduceL1                reduces
ReduceL2                reduces
ReduceLogSum            reduces
ReduceLogSumExp         reduces
ReduceMax               reduction
ReduceMean              reduction accumulates
ReduceMin               reduction
ReduceProd              on_shapes reduces
ReduceSum               reduction accumulates
ReduceSumSquare         reduces
Relu                    elementwise rectifier monotonic
Reshape                 reshape layout copies keeps_grid
Resize                  resize repeats accumulates keeps_grid
RNN                     recurrent accumulates
Round                   elementwise discontinuous
Selu                    elementwise monotonic
SequenceAt              unpacks
SequenceConstruct       packs
SequenceEmpty           packs
SequenceInsert          packs
SequenceLength          unpacks
Shrink                  elementwise
Sigmoid                 elementwise gate monotonic rounds compresses
Sign                    elementwise discontinuous
Sin                     elementwise rounds
Sinh                    elementwise
Slice                   copies selects keeps_grid
Softmax                 rounds compresses
Softplus                elementwise monotonic rounds
Softsign                elementwise monotonic
SpaceToDepth            batch_first
Split                   copies keeps_grid
SplitToSequence         packs
Sqrt                    elementwise rounds compresses
Squeeze                 reshape layout copies keeps_grid
STFT                    batch_first
Sub                     elementwise arithmetic sum monotonic on_shapes rounds
Sum                     elementwise sum variadic monotonic rounds
Swish                   elementwise monotonic
Tan                     elementwise
Tanh                    elementwise gate monotonic rounds compresses
ThresholdedRelu         elementwise
Tile                    copies repeats
TopK                    discontinuous
Transpose               layout copies keeps_grid
Unique                  selects
Unsqueeze               reshape layout copies keeps_grid
Upsample                resize
Where                   elementwise
Xor                     elementwise
ZipMap                  packs
"""

_LINES = [line.split() for line in _TABLE.strip().splitlines()]
_TAGS = {name: {Tag[word.upper()] for word in words} for name, *words in _LINES}
assert len(_TAGS) == len(_LINES), "an operator has two lines"


@cache
def tagged(*tags: Tag) -> frozenset[str]:
    """The operators that have any of these tags."""
    return frozenset(name for name, own in _TAGS.items() if not own.isdisjoint(tags))


def has(node: ir.Node | None, *tags: Tag) -> bool:
    """Whether a node is a standard operator with any of these tags."""
    return node is not None and node.op_type in tagged(*tags) and not node.domain
