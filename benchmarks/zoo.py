"""Published architectures with random weights and calibrated statistics, exported with every BatchNorm intact."""

import warnings
from pathlib import Path

PLAIN = "simple dcgan tabular resnet18 resnet50 mobilenetv3_small_100".split()
UNUSUAL = "densenet121 resnetv2_50 convmixer_768_32 levit_128s efficientvit_m0 inception_next_atto".split()
BRANCHED = "repvgg_a0 mobileone_s0 mobileone_s1 ghostnetv3_100 fastvit_t8 repvit_m0_9 repghostnet_100".split()
NAMES = PLAIN + UNUSUAL + BRANCHED


def build(name: str, folder: Path) -> Path:
    """Write the model unless it is there, and for a multi-branch one also what timm makes of its source.

    Any timm name will do. One with a tag, such as resnet18.a1_in1k, gets its pretrained weights.
    """
    path = folder / f"{name}.onnx"
    if path.exists():
        return path
    import timm
    import torch
    from timm.utils import reparameterize_model

    from benchmarks.small_networks import SMALL

    def export(model: torch.nn.Module, target: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model.eval(), (torch.randn(1, *shape),), target, dynamo=False, do_constant_folding=False,
                opset_version=17, input_names=["input"], output_names=["output"],
            )  # fmt: skip

    torch.manual_seed(0)
    model = SMALL[name][0]() if name in SMALL else timm.create_model(name, pretrained="." in name)
    shape = SMALL[name][1] if name in SMALL else model.pretrained_cfg["input_size"]
    if "." not in name:
        with torch.no_grad():
            for layer in model.modules():
                if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                    layer.momentum = None
                    layer.weight.uniform_(0.3, 1.0)
                    layer.bias.normal_(0, 0.2)
            model.train()(torch.randn(8, *shape))
    folder.mkdir(parents=True, exist_ok=True)
    if name.partition("_")[0] in {known.partition("_")[0] for known in BRANCHED}:
        export(reparameterize_model(model.eval()), path.with_suffix(".timm.onnx"))
    export(model, path)
    return path
