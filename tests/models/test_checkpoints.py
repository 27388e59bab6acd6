"""Checkpoints in the forms that training code saves."""

import argparse
import pickle
from collections import defaultdict, deque
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from convserve_models.errors import ModelError
from convserve_models.weights.checkpoint import read_checkpoint
from convserve_models.weights.published import load_network
from convserve_models.zoo import ZOO
from convserve_models.zoo.networks.lenet import LeNet5
from support import Recorded

STATE, OTHER = LeNet5(classes=3).state_dict(), LeNet5(classes=3).state_dict()


def under(prefix, state=STATE):
    return {prefix + key: tensor for key, tensor in state.items()}


def optimizer_state():
    optimizer = torch.optim.Adam((network := LeNet5()).parameters())
    network(torch.zeros(1, 1, 32, 32)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


class Hyperparameters(dict):
    """Like Lightning's hyperparameters: a dict subclass that the loader must not import."""


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(content, key="", progress=None, **options):
        torch.save(content, file := tmp_path / "weights.ckpt", **options)
        checkpoint = read_checkpoint(file, key)
        return load_network(ZOO["lenet5"], checkpoint, progress or Recorded()).state_dict()

    return saved_and_loaded


@pytest.mark.parametrize(
    "content",
    [
        under("module."),
        under("_orig_mod.module."),
        {key.replace("features.", "features.module."): tensor for key, tensor in STATE.items()},
        {key: tensor.double() for key, tensor in STATE.items()},
        {"epoch": 3, "loss": torch.tensor(0.1), "model": STATE, "optimizer": optimizer_state()},
        {"net": STATE, "acc": torch.tensor(0.9), "best": np.float64(0.9), "seen": np.arange(3)},
        {"state_dict": under("module."), "args": argparse.Namespace(data=Path("birds"), lr=0.1)},
        {"model_state_dict": STATE, "history": defaultdict(list, loss=[1.0]), "to": torch.half},
        {
            "state_dict": under("model.") | {"criterion.weight": torch.ones(3)},
            "hyper_parameters": Hyperparameters(lr=0.1),
        },
        torch.optim.swa_utils.AveragedModel(LeNet5(classes=3)).state_dict() | under("module."),
    ],
)
def test_the_weights_are_found(load, content):
    torch.testing.assert_close(load(content), STATE)


def test_torchs_older_format(load):
    content = {"state_dict": STATE, "args": argparse.Namespace(lr=0.1), "best": np.float32(0.5)}
    torch.testing.assert_close(load(content, _use_new_zipfile_serialization=False), STATE)


def test_safetensors_with_a_prefix(tmp_path):
    safetensors.torch.save_file(under("model."), file := tmp_path / "weights.safetensors")
    network = load_network(ZOO["lenet5"], read_checkpoint(file), Recorded())
    torch.testing.assert_close(network.state_dict(), STATE)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"model_ema": under("module.", OTHER), "model": STATE}, "model_ema"),
        ({"state_dict": under("ema.", OTHER) | under("net.")}, "state_dict.ema"),
    ],
)
def test_a_moving_average_is_taken_only_when_asked_for(load, content, key):
    torch.testing.assert_close(load(content, progress=(progress := Recorded())), STATE)
    assert key in progress.text.partition("--weights-key")[2]
    torch.testing.assert_close(load(content, key), OTHER)


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        ({"teacher": OTHER, "student": STATE}, "", "--weights-key student or teacher"),
        ({"model": STATE}, "ema", "no key 'ema'. It has model"),
        (under("backbone.") | {"head.weight": torch.ones(2, 3)}, "", "unexpected: head.weight"),
        ({"model": dict(list(STATE.items())[1:])}, "", "missing: features.0.weight"),
        (STATE | {"features.0.bias": torch.ones(7)}, "", r"features.0.bias \(7 instead of 6\)"),
        ({"model": {"other.weight": torch.ones(2)}}, "", "unexpected: model.other.weight"),
        (under("body.") | {"features.0.bias": torch.ones(6)}, "", r"0.bias \(outside body\)"),
        ({"best": STATE | {"features.9.bias": torch.ones(2)}}, "", "unexpected: features.9.bias"),
        (LeNet5(), "", "whole saved network.*state_dict"),
        ([1, 2], "", "no named tensors"),
    ],
)
def test_nothing_loads_partly_or_by_a_guess(load, content, key, message):
    with pytest.raises(ModelError, match=message):
        load(content, key)


class Options:
    """Like fastai's options, which have an attribute with the name of a dict method."""

    def __init__(self):
        self.items = [{"lr": 0.01}]


class Losses(list):
    pass


FORMATS = [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]


@pytest.mark.parametrize("options", FORMATS)
def test_what_plays_no_part_in_the_answers_is_ignored(load, options):
    others = {
        "options": Options(),
        "recent": deque([0.9, 0.7], 20),
        "losses": Losses([Options()]),
        "confusion": np.eye(3),
        "by_day": {date(2020, 1, 2): {Path("a"), range(3)}},
        "random": np.random.default_rng(0),
    }
    counted = {key: torch.nn.Parameter(tensor) for key, tensor in STATE.items()}
    counted |= {"total_ops": torch.zeros(1), "features.total_params": torch.zeros(1)}
    torch.testing.assert_close(load({"model": counted, **others}, **options), STATE)


@pytest.mark.parametrize("options", FORMATS)
def test_pickled_code_is_not_run(load, tmp_path, options):
    sprung = str(tmp_path / "sprung")

    class Trap:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    traps = [
        Trap(open, (sprung, "w")),
        Trap(torch.save, (1, sprung)),
        Trap(torch._tensor._rebuild_from_type_v2, (open, torch.Tensor, (sprung, "w"), {})),
        Trap(torch.storage._load_from_bytes, (pickle.dumps(Trap(open, (sprung, "w"))),)),
    ]
    torch.testing.assert_close(load({"model": STATE, "notes": traps}, **options), STATE)
    assert not Path(sprung).exists()


def test_saved_programs_are_refused_with_advice(tmp_path):
    network, example = LeNet5().eval(), torch.zeros(2, 1, 32, 32)
    torch.jit.trace(network, example).save(tmp_path / "traced.pt")
    torch.export.save(torch.export.export(network, (example,)), tmp_path / "program.pt2")
    for name, message in (("traced.pt", "TorchScript.*ONNX"), ("program.pt2", "program.*as MODEL")):
        with pytest.raises(ModelError, match=message):
            read_checkpoint(tmp_path / name)


def test_a_zoo_architecture_takes_grayscale_images(tmp_path):
    import torchvision

    (theirs := torchvision.models.resnet18(num_classes=3)).conv1 = torch.nn.Conv2d(
        1, 64, 7, 2, 3, bias=False
    )
    torch.save(theirs.eval().state_dict(), file := tmp_path / "gray.pt")
    ours = load_network(ZOO["resnet18"], read_checkpoint(file), Recorded(), channels=1)
    image = torch.rand(1, 1, 32, 32)
    torch.testing.assert_close(ours(image), theirs(image))
