"""Which passes there are, and in what order they are tried."""

from difflib import get_close_matches

from bnfold.errors import BadInput
from bnfold.rewrite.options import Options
from bnfold.rewrite.passes.base import Pass
from bnfold.rewrite.passes.channels.removal import RemoveChannels, SkipConstantFilters
from bnfold.rewrite.passes.equalize import EqualizeAll, EqualizeMerged
from bnfold.rewrite.passes.fold.affine import AsConv, FoldAffine
from bnfold.rewrite.passes.fold.channel_order import FoldChannelOrder
from bnfold.rewrite.passes.merge.layers import JoinLayers, MergeBranches
from bnfold.rewrite.passes.reorder_layers import PoolFirst, ResizeLast
from bnfold.rewrite.passes.sequences import SequenceAlongWidth
from bnfold.rewrite.passes.tidy import (
    activations,
    branches,
    constants,
    copies,
    duplicates,
    no_ops,
    padding,
    reshapes,
    transposes,
)

TIDYING: list[type[Pass]] = [
    branches.TakeBranch,
    no_ops.DropDead,
    branches.DropFailingBranch,
    no_ops.DropNoOps,
    no_ops.DropNeutral,
    constants.ScalarBounds,
    constants.FoldConstants,
    reshapes.FixTargets,
    reshapes.CancelLayout,
    transposes.CancelAcross,
    transposes.UnbindFirst,
    copies.ConcatenateScatter,
    copies.SliceParts,
    copies.JoinSlices,
    copies.JoinConcats,
    padding.AbsorbPadding,
    padding.PadEveryAxis,
    activations.FuseHardGates,  # before folding, which would take their constants apart
    activations.LeakUniformly,
]


def stages(options: Options) -> list[list[type[Pass]]]:
    """The passes of a stage take turns until none finds anything to do. Then the next stage begins."""
    folding = dict.fromkeys(TIDYING, options.tidy) | {
        constants.FoldConstants: options.tidy or options.expand_weights,
        reshapes.CancelLayout: True,
        # Merging comes first, as a fold might move a transform into a tensor that the branches share.
        MergeBranches: options.merge,
        FoldChannelOrder: True,
        FoldAffine: True,
        # Sharing comes last, as a shared tensor can no longer absorb a different transform for each reader.
        duplicates.ShareWeights: options.tidy,
        duplicates.EliminateCommonSubexpressions: options.tidy,
    }
    shrinking = folding | dict.fromkeys([RemoveChannels, PoolFirst, ResizeLast, JoinLayers], options.shrink)
    finishing = shrinking | {SkipConstantFilters: options.shrink, SequenceAlongWidth: options.tidy}
    targeting = {EqualizeMerged: options.merge and not options.float_only, AsConv: options.as_conv}
    equalizing = {EqualizeAll: options.equalize}  # first, while the BatchNorms still hold their statistics
    in_order = (equalizing, folding, shrinking, finishing, targeting)
    return [[kind for kind, is_on in stage.items() if is_on] for stage in in_order]


def pass_names() -> list[str]:
    return sorted({kind.name for stage in stages(Options(as_conv=True)) for kind in stage})


def skipped_passes(options: Options) -> set[str]:
    """The passes that `--skip` names, in any case, and perhaps several with commas between them."""
    names = {name.strip().lower().replace("_", "-") for given in options.skip for name in given.split(",")}
    if unknown := sorted(names.difference(known := pass_names())):
        (nearest,) = get_close_matches(unknown[0], known, n=1, cutoff=0)
        raise BadInput(f"--skip knows no pass '{unknown[0]}'. Did you mean '{nearest}'? --help lists them all")
    return names
