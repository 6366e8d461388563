"""Making torch compute in the float32 that the exported model will."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def in_float32(device: torch.device) -> Iterator[None]:
    """Turn off TF32, bfloat16 and the caller's autocast, which keep 10 bits of each value or fewer."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    # Parents come first, so that a setting which only inherits its value is left to inherit it.
    settings = (backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, onednn.conv, onednn.rnn, onednn.matmul)
    with ExitStack() as undo, torch.autocast(device.type, enabled=False):
        for setting in settings:
            if setting.fp32_precision != "ieee":
                undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield
