"""Removing what exporters and other rewrites leave behind."""

from bnfold.rewrite.passes.tidy.activations import FuseHardGates, LeakUniformly
from bnfold.rewrite.passes.tidy.branches import DropFailingBranch, TakeBranch
from bnfold.rewrite.passes.tidy.constants import FoldConstants, ScalarBounds
from bnfold.rewrite.passes.tidy.copies import JoinConcats, JoinSlices, SliceParts
from bnfold.rewrite.passes.tidy.duplicates import ComputeOnce, ShareWeights
from bnfold.rewrite.passes.tidy.idle import DropDead, DropIdle, DropNeutral
from bnfold.rewrite.passes.tidy.layout import CancelLayout, FixTargets
from bnfold.rewrite.passes.tidy.padding import AbsorbPadding
from bnfold.rewrite.passes.tidy.scatters import ConcatenateScatter
from bnfold.rewrite.passes.tidy.transposes import CancelAcross
from bnfold.rewrite.passes.tidy.unbinding import UnbindFirst

TIDYING = (
    TakeBranch,
    DropDead,
    DropFailingBranch,
    DropIdle,
    DropNeutral,
    ScalarBounds,
    FoldConstants,
    FixTargets,
    CancelLayout,
    CancelAcross,
    UnbindFirst,
    ConcatenateScatter,
    SliceParts,
    JoinSlices,
    JoinConcats,
    AbsorbPadding,
    FuseHardGates,  # folding would take their constants apart
    LeakUniformly,
)
# These come after folding, as a shared tensor can no longer take a different map for each reader.
SHARING = (ShareWeights, ComputeOnce)
