"""Which rewrites there are, and in what order they are tried."""

from bnfold.rewrite.edit import Pass
from bnfold.rewrite.options import Options
from bnfold.rewrite.passes.as_conv import AsConv
from bnfold.rewrite.passes.fold_maps import FoldMaps
from bnfold.rewrite.passes.merge import MergeBranches
from bnfold.rewrite.passes.merge.equalize import EqualizeMerged
from bnfold.rewrite.passes.reorder_channels import ReorderChannels
from bnfold.rewrite.passes.shrink.chains import JoinLayers
from bnfold.rewrite.passes.shrink.channels import RemoveChannels
from bnfold.rewrite.passes.shrink.constant_filters import SkipConstantFilters
from bnfold.rewrite.passes.shrink.order import EnlargeLast, PoolFirst
from bnfold.rewrite.passes.tidy import SHARING, TIDYING
from bnfold.rewrite.passes.tidy.constants import FoldConstants
from bnfold.rewrite.passes.tidy.layout import CancelLayout


def stages(options: Options) -> list[list[type[Pass]]]:
    """The passes of a stage take turns until none finds anything to do. Then the next stage begins."""
    folding: dict[type[Pass], bool] = {
        **{kind: options.tidy or (kind is FoldConstants and options.expand_weights) for kind in TIDYING},
        # Merging sees through maps, while a fold might move one into a tensor that the branches share.
        MergeBranches: options.merge,
        ReorderChannels: True,
        FoldMaps: True,
        CancelLayout: True,
        **dict.fromkeys(SHARING, options.tidy),
    }
    shrinking = folding | dict.fromkeys([RemoveChannels, PoolFirst, EnlargeLast, JoinLayers], options.shrink)
    finishing = shrinking | {SkipConstantFilters: options.shrink}
    targeting = {EqualizeMerged: options.merge and not options.float_only, AsConv: options.as_conv}
    return [[kind for kind, is_on in stage.items() if is_on] for stage in (folding, shrinking, finishing, targeting)]
