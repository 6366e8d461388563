"""What `recalibrate` returns and writes, and what it leaves alone."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from checkpoints import Net, assert_computes, trained
from recalibrated import assert_settled, images
from torch import nn
from torch.utils.data import DataLoader

import bnfold
from bnfold import BadInput, InternalError
from bnfold.pytorch.recalibration.statistics import Moments


def test_argument_and_random_state_are_left_alone():
    net, data = trained(Net()).train(), images()
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    result = bnfold.recalibrate(net, DataLoader(data, 8, shuffle=True)).model
    assert net.training and not result.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(dict(result.named_parameters()), dict(net.named_parameters()), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_report_says_how_far_the_statistics_moved():
    report = bnfold.recalibrate(nn.BatchNorm1d(2), torch.tensor([[2.0, -1], [10, 1]]))
    (layer,) = report.layers
    assert (layer.mean_shift, layer.std_ratio) == pytest.approx((6 / 4, 4), rel=1e-4)


def test_output_is_a_state_dict(tmp_path):
    net, data = trained(Net()), images()
    report = bnfold.recalibrate(net, data, tmp_path / "settled.pt")
    assert report.model is None
    net.load_state_dict(torch.load(report.output))
    assert_settled(net, data)


def test_export_takes_statistics_and_shape_from_the_data():
    net, data = trained(Net()), images()
    report = bnfold.export(net, recalibrate=data)
    assert_computes(report.model, bnfold.recalibrate(net, data).model)


def test_output_may_not_be_the_data(tmp_path):
    np.save(path := tmp_path / "data.npy", images())
    with pytest.raises(BadInput, match="overwrite"):
        bnfold.recalibrate(Net(), path, path)
    np.testing.assert_array_equal(np.load(path), images())


@pytest.mark.parametrize("device", ["abacus", "meta"])
def test_useless_device(device):
    with pytest.raises(BadInput, match=f"--device {device}"):
        bnfold.recalibrate(Net(), images(), device=device)


def test_our_own_fault_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(Moments, "of", lambda values: {}["bug"])
    with pytest.raises(InternalError) as caught:
        bnfold.recalibrate(Net(), images())
    assert isinstance(caught.value.__cause__, KeyError)


def test_reduced_precision_is_off_meanwhile_and_back_afterwards(request):
    backends = torch.backends
    settings = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    for setting, precision in ((backends.cuda.matmul, "tf32"), (backends.mkldnn.conv, "bf16")):
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = precision

    def precisions():
        return tuple(setting.fp32_precision for setting in settings)

    net, before, during = trained(Net()), precisions(), set()
    net.register_forward_hook(lambda *_: during.add(precisions()))
    with torch.autocast("cpu"):
        settled = bnfold.recalibrate(net, images()).model
    assert (during, precisions()) == ({("ieee",) * 4}, before)
    assert_settled(settled, images())
