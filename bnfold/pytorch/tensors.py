"""Tensors among other values, and the calls that take values out of them."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# These hand a tensor's values to Python, where no graph can follow them.
VALUE_READS = (
    Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__array__,
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.equal, Tensor.allclose, torch.equal, torch.allclose,
)  # fmt: skip


def tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
