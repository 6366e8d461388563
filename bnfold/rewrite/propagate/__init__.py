"""The engine that moves a per-channel scale and shift through the graph. It knows only what is exact."""

from bnfold.rewrite.propagate.engine import Crossing, Propagation, Pull, rescale
from bnfold.rewrite.propagate.tracing import across, can_cross, passes_shift, trace_channels

__all__ = ["Crossing", "Propagation", "Pull", "across", "can_cross", "passes_shift", "rescale", "trace_channels"]
