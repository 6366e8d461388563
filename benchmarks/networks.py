"""The zoo in PyTorch. Unless a name has a tag, its weights are random and its statistics calibrated."""

from itertools import pairwise

import timm
import torch
from torch import nn
from torch.nn.utils import prune
from torchvision.models.segmentation import lraspp_mobilenet_v3_large


def simple() -> nn.Module:
    features = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(16 * 32 * 32, 10), nn.BatchNorm1d(10))


def dcgan() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((100, 256, 128, 64, 32)):
        upsample = nn.ConvTranspose2d(inputs, outputs, 4, 2, padding=1 if layers else 0, bias=False)
        layers += [upsample, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())


def tabular() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((64, 256, 256, 128)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.BatchNorm1d(outputs)]
    return nn.Sequential(*layers, nn.Linear(128, 2))


def expanded() -> nn.Module:
    """A super-resolution network that is trained wide and linear, as SESR and ExpandNets are."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 32, 32, 32, 32, 12)):
        layers += [nn.Conv2d(inputs, 128, 3, padding=1), nn.BatchNorm2d(128), nn.Conv2d(128, outputs, 1)]
        layers.append(nn.PReLU(outputs))
    return nn.Sequential(*layers, nn.PixelShuffle(2))


class MlpDecoder(nn.Module):
    """SegFormer's head on a ResNet-18: it projects and enlarges each stage, and mixes them all."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = timm.create_model("resnet18", features_only=True, out_indices=(1, 2, 3, 4))
        self.projections = nn.ModuleList(nn.Conv2d(n, 256, 1) for n in self.encoder.feature_info.channels())
        mixing = nn.Conv2d(4 * 256, 256, 1, bias=False), nn.BatchNorm2d(256), nn.ReLU()
        self.head = nn.Sequential(*mixing, nn.Conv2d(256, 19, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        stages = self.encoder(x)
        enlarge = nn.Upsample(stages[0].shape[2:], mode="bilinear")
        return self.head(torch.cat([enlarge(f(y)) for f, y in zip(self.projections, stages, strict=True)], 1))


_NOT_IN_TIMM = {
    "simple": (simple, (3, 32, 32)),
    "dcgan": (dcgan, (100, 1, 1)),
    "tabular": (tabular, (64,)),
    "expanded": (expanded, (3, 96, 96)),
    "mlp_decoder": (MlpDecoder, (3, 256, 256)),
    "lraspp": (lambda: lraspp_mobilenet_v3_large(weights_backbone=None), (3, 256, 256)),
}


@torch.no_grad()
def create(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """A model in eval mode, and the shape of one sample.

    slimmed_NAME has half of each BatchNorm's gammas and betas zeroed, and masked_NAME half of each Conv's filters.
    """
    torch.manual_seed(0)
    if name in _NOT_IN_TIMM:
        model, shape = _NOT_IN_TIMM[name][0](), _NOT_IN_TIMM[name][1]
    else:
        model = timm.create_model(name.removeprefix("slimmed_").removeprefix("masked_"), pretrained="." in name)
        shape = model.pretrained_cfg["input_size"]
    if "." not in name:
        _calibrate(model, shape)
    for layer in model.modules():
        if name.startswith("slimmed_") and isinstance(layer, nn.BatchNorm2d):
            weakest = layer.weight.abs().topk(layer.num_features // 2, largest=False).indices
            layer.weight[weakest] = layer.bias[weakest] = 0
        if name.startswith("masked_") and isinstance(layer, nn.Conv2d):
            prune.remove(prune.random_structured(layer, "weight", 0.5, 0), "weight")
    return model.eval(), shape


def _calibrate(model: nn.Module, shape: tuple[int, ...]) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = None
            layer.weight.uniform_(0.3, 1.0)
            layer.bias.normal_(0, 0.2)
    model.train()(torch.randn(8, *shape))
