"""What a state dict may hold besides the model's weights."""

import pytest
import torch
from checkpoints import NET, SHAPE, Net, assert_computes, count_batchnorms, trained
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

import bnfold
from bnfold import BadInput


@pytest.mark.parametrize("into_pruned", [False, True])
def test_pruning_masks_are_applied(into_pruned):
    net, blank = trained(Net()), Net()
    for model in (net, blank) if into_pruned else (net,):
        prune.l1_unstructured(model.block.conv, "weight", 0.5)
        prune.l1_unstructured(model.fc, "bias", 0.5)
    state = {f"model.{name}": tensor for name, tensor in net.state_dict().items()}
    assert_computes(bnfold.export(state, model=blank, input_shapes=SHAPE).model, net)


def test_counters_of_a_profiler_are_left_out_and_nothing_else():
    net = trained(Net())
    state = net.state_dict() | dict.fromkeys(["total_ops", "total_params", "fc.total_ops"], torch.zeros(1))
    assert_computes(bnfold.export(state, model=NET, input_shapes=SHAPE).model, net)
    for name in ("fc.subtotal_ops", "fc.weight_mask", "ema_other"):
        with pytest.raises(BadInput, match=f"no place for {name}"):
            bnfold.export(state | {name: torch.zeros(1)}, model=NET, input_shapes=SHAPE)


def test_recalibrated_statistics_load_into_a_layer_that_tracks_none(tmp_path):
    net, data = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False)), torch.rand(8, 3)
    bnfold.recalibrate(net, data, tmp_path / "settled.pt")
    report = bnfold.export(tmp_path / "settled.pt", model=net, input_shapes=["2,3"], fold=True)
    assert count_batchnorms(report.model) == 0
    assert_computes(report.model, bnfold.recalibrate(net, data).model, (3,))


def prepared_for_qat(version):
    net = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    net.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(quantization.fuse_modules_qat(net, [["1", "2", "3"]]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
@pytest.mark.parametrize("only_observed", [False, True])
def test_quantization_aware_training_keeps_its_ranges(version, only_observed):
    """The observers are saved while still on, and have seen a much wider range than the samples of the check have."""
    torch.manual_seed(0)
    net = prepared_for_qat(version)
    if only_observed:
        net.apply(quantization.disable_fake_quant)
    net(10 * torch.randn(4, 3, 8, 8))
    net.apply(quantization.enable_fake_quant)
    report = bnfold.export(net.state_dict(), model=prepared_for_qat(version), input_shapes=SHAPE)
    assert_computes(report.model, net.apply(quantization.disable_observer).eval())
