"""PyTorch's own layers, and the hooks that compute a layer's weight."""

from bnfold.pytorch.checkpoints.sources.source import Source

_PRUNING = "PruningContainer Identity RandomUnstructured L1Unstructured RandomStructured LnStructured CustomFromMask"
_ACTIVATIONS = "celu elu glu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu sigmoid silu softmax tanh"


class Torch(Source):
    name = "torch"
    layers = ("torch.nn.modules",)
    helpers = (
        *(f"torch.nn.utils.prune.{name}" for name in _PRUNING.split()),
        "torch.nn.utils.spectral_norm.SpectralNorm",
        "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
        "torch.nn.utils.weight_norm.WeightNorm",
    )
    functions = (
        *(f"torch.nn.functional.{name}" for name in _ACTIVATIONS.split()),
        "torch._C._nn.gelu",
        "torch._C._nn.softplus",
    )
    unused_attributes = ("_load_state_dict_pre_hooks",)
