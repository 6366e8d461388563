"""Checkpoints as people lay them out. Each is compared with PyTorch at two batch sizes."""

import argparse
import collections
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import NET, SHAPE, Net, assert_computes, count_batchnorms, saved, sequential, trained
from torch import nn

import bnfold
from bnfold import BadInput

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class AttributeDict(dict):
    pass


class History(list):
    pass


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def training_checkpoint(net):
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    return {
        "epoch": 3,
        "model": net.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, folder=Path("runs")),
        "best": np.float64(0.9),
        "name": np.str_("run"),
        "losses": np.arange(3.0),
        "rng": (torch.get_rng_state(), np.random.get_state()),
        "history": History([1, collections.defaultdict(list, a=[1]), collections.deque([2])]),
        "criterion": nn.CrossEntropyLoss(),
    }


def lightning_checkpoint(net):
    return {
        "pytorch-lightning_version": "2.6.0",
        "state_dict": prefixed(net.state_dict(), "model."),
        "callbacks": {"ModelCheckpoint{'monitor': None}": {"best_model_score": torch.tensor(0.5)}},
        "hyper_parameters": AttributeDict(lr=0.1),
    }


LAYOUTS = {
    "state dict": lambda net: net.state_dict(),
    "training": training_checkpoint,
    "lightning": lightning_checkpoint,
    "parallel": lambda net: prefixed(net.state_dict(), "module."),
    "nested prefixes": lambda net: {"net": prefixed(net.state_dict(), "_orig_mod.module._orig_mod.")},
    "compiled part": lambda net: {k.replace("block.", "block._orig_mod."): v for k, v in net.state_dict().items()},
    "averaged": lambda net: torch.optim.swa_utils.AveragedModel(net).state_dict(),
    "no counters": lambda net: {k: v for k, v in net.state_dict().items() if "num_batches" not in k},
    "list": lambda net: [net.state_dict(), 7],
    "attribute": lambda net: argparse.Namespace(weights=AttributeDict(net.state_dict())),
    "parameters": lambda net: net.state_dict(keep_vars=True),
    "whole": lambda net: net,
    "whole compiled": torch.compile,
    "whole parallel": lambda net: {"model": nn.DataParallel(net), "epoch": 1},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}], ids=["zip", "legacy", "p5"]
)
def test_layouts(tmp_path, layout, options):
    net = trained(Net())
    path = saved(LAYOUTS[layout](net), tmp_path, **options)
    report = bnfold.export(path, model=NET, input_shapes=SHAPE)
    assert count_batchnorms(report.model) == report.batchnorms == 2
    assert_computes(report.model, net)


def test_rival_weights_need_a_key(tmp_path):
    net, ema = trained(Net()), trained(Net(), seed=1)
    path = saved({"model": net.state_dict(), "ema": {"module": ema.state_dict(), "updates": 4}}, tmp_path)
    with pytest.raises(BadInput, match="--key model or --key ema"):
        bnfold.export(path, model=NET, input_shapes=SHAPE)
    with pytest.raises(BadInput, match="no weights under --key best: it has tensors under model, ema"):
        bnfold.export(path, model=NET, input_shapes=SHAPE, key="best")
    for key, expected in (("model", net), ("ema", ema)):
        assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE, key=key).model, expected)


def test_saved_module_with_rival_weights_needs_a_key(tmp_path):
    net, ema = sequential(), trained(sequential(), seed=1)
    for rival in (ema, ema.state_dict()):
        path = saved({"model": net, "ema": rival}, tmp_path)
        with pytest.raises(BadInput, match="--key model or --key ema"):
            bnfold.export(path)
        assert_computes(bnfold.export(path, key="ema").model, ema)


def test_part_of_a_state_dict_needs_a_key(tmp_path):
    net = trained(Net())
    path = saved({"state_dict": prefixed(net.state_dict(), "backbone.") | {"head.weight": torch.ones(2)}}, tmp_path)
    with pytest.raises(BadInput, match=r"--key state_dict\.backbone"):
        bnfold.export(path, model=NET, input_shapes=SHAPE)
    assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE, key="state_dict.backbone").model, net)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_average_under_flattened_names_is_a_second_set(tmp_path, prefix):
    net, ema = trained(Net()), trained(Net(), seed=1)
    flattened = {f"ema_{name.replace('.', '_')}": tensor for name, tensor in ema.state_dict().items()}
    state = prefixed(net.state_dict() | flattened, prefix)
    path = saved(state if prefix else {"state_dict": state}, tmp_path)
    with pytest.raises(BadInput, match=r"--key state_dict or --key state_dict_ema$"):
        bnfold.export(path, model=NET, input_shapes=SHAPE)
    for key, expected in (("state_dict", net), ("state_dict_ema", ema)):
        assert_computes(bnfold.export(path, model=NET, input_shapes=SHAPE, key=key).model, expected)


def test_a_models_own_average_stays_with_it():
    net = trained(nn.Linear(3, 2))
    net.register_buffer("ema_weight", torch.zeros(2, 3))
    assert_computes(bnfold.export(net.state_dict(), model=net, input_shapes=["1,3"]).model, net, (3,))
