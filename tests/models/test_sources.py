"""Modules, factories and timm's architectures, and the preprocessing that goes with them."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from convserve.cli.export import export
from convserve_models.bundle.presets import PRESETS
from convserve_models.choices import parse_model
from convserve_models.errors import ModelError
from convserve_models.export import export_module
from convserve_models.export.classifier import SourceOptions
from convserve_models.export.preprocessing import PreprocessingOptions, as_options
from convserve_models.export.sources import load_classifier
from convserve_models.progress import Progress
from networks import shade_network
from shades import SHADE_RECIPE
from support import logits_of


def parsed(line):
    """Parses preprocessing options with the command's own parser."""
    given = export.make_context("export", ["any", "--out=any", *line.split()]).params
    return PreprocessingOptions(**{n: given[n] for n in PreprocessingOptions.__annotations__})


def loaded(model, line="", **options):
    return load_classifier(
        parse_model(model), SourceOptions(preprocessing=parsed(line), **options), Progress()
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_is_in_the_help_and_the_options_that_export_prints_give_it(preset):
    assert preset in next(option.help for option in export.params if option.name == "preset")
    recipe = parsed(as_options(PRESETS[preset])).resolve(None, "")
    assert as_options(recipe) == as_options(PRESETS[preset])


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--preprocess imagenet --size 299", {"width": 299, "shorter_side": 342}),
        ("--preprocess unit --size 20x30 --channels 1", {"shape": (20, 30, 1), "std": (1,)}),
        (
            "--size 8 --squash --bgr --mean 51,102,255 --std 1 --pixel-max 255",
            {"mean": (1, 0.4, 0.2), "std": (1 / 255,) * 3},
        ),
    ],
)
def test_options_change_a_preset_or_replace_it(line, fields):
    recipe = parsed(line).resolve(None, "")
    assert {name: getattr(recipe, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--size 64 --mean 0.5", r"give --shorter-side \(or --squash\), --std\."),
        ("--preprocess nope", "no preset 'nope'"),
        ("--preprocess imagenet --mean 123,116,103", "--pixel-max 255"),
        ("--preprocess imagenet --std 0", "greater than 0"),
        ("--preprocess imagenet --mean 0.1,0.2", "one value for each channel"),
        ("--preprocess imagenet --shorter-side 100", "at least the height"),
    ],
)
def test_preprocessing_is_never_guessed(line, message):
    with pytest.raises(ModelError, match=message):
        parsed(line).resolve(None, "own.pt")


def test_a_module_is_exported_without_its_softmax_and_is_left_as_it_was(tmp_path):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 16), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout())
    module = nn.DataParallel(nn.Sequential(body, nn.Softmax(1))).double().train()
    before = copy.deepcopy(module.state_dict())
    manifest = export_module(
        module, tmp_path, name="own", preprocess=SHADE_RECIPE, labels=[*"abcd"]
    )
    assert manifest.labels == [*"abcd"]
    assert all(layer.training for layer in module.modules())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    logits = logits_of(tmp_path)(np.full((1, 16, 16, 3), 255, np.uint8))
    expected = body.eval()(torch.ones(1, 3, 16, 16).double()).detach()
    np.testing.assert_allclose(logits, expected, atol=1e-5)


class Branching(nn.Module):
    def forward(self, logits):
        return logits if logits.sum() > 0 else -logits


@pytest.mark.parametrize(
    ("last", "labels", "message"),
    [
        (nn.Identity(), ["a", "b"], r"2 labels \(a, b\).*64 classes"),
        (nn.LSTM(64, 2), None, "returns a tuple"),
        (nn.Unflatten(1, (8, 8)), None, "one score for each class"),
        (Branching(), None, "PyTorch can't export"),
    ],
)
def test_modules_that_cannot_be_served(tmp_path, last, labels, message):
    module = shade_network().append(last)
    with pytest.raises(ModelError, match=message):
        export_module(module, tmp_path / "out", name="own", preprocess="unit", labels=labels)
    assert not list(tmp_path.iterdir())


def test_a_factory_in_the_working_folder_or_in_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets/tiny.py").write_text("import torch\nbuild = lambda: torch.nn.Conv2d(3, 2, 4)")
    torch.save({"model": (reference := nn.Conv2d(3, 2, 4)).state_dict()}, weights := tmp_path / "w")
    for factory in ("nets.tiny:build", "nets/tiny.py:build"):
        module = loaded(factory, "--preprocess unit --size 4", weights=weights).network.module
        torch.testing.assert_close(module.state_dict(), reference.state_dict())
    for factory, message in (("nets.tiny:gone", "AttributeError"), ("os:getcwd", "not a str")):
        with pytest.raises(ModelError, match=message):
            loaded(factory, "--preprocess unit")


def test_own_weights_for_a_timm_architecture_inherit_nothing(tmp_path):
    reference = timm.create_model("test_efficientnet", num_classes=1000)
    torch.save({"state_dict": reference.state_dict()}, weights := tmp_path / "own.pt")
    with pytest.raises(ModelError, match=r"not known.*timm's own weights use --size 160"):
        loaded("timm:test_efficientnet", weights=weights)
    classifier = loaded("timm:test_efficientnet", "--preprocess signed", weights=weights)
    assert classifier.labels[281] == "281"
    torch.testing.assert_close(classifier.network.module.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("model", "message"),
    [("timm:nope", "timm can't create"), ("own.pt", "as --weights"), ("gone.onnx", "no file")],
)
def test_unknown_models(model, message):
    with pytest.raises(ModelError, match=message):
        loaded(model)


@given(
    st.sampled_from(sorted(PRESETS)),
    st.sampled_from(
        ["", "--size 40x56", "--interpolation bicubic", "--squash", "--crop-rounding down"]
    ),
    st.lists(st.floats(0.001, 1), min_size=6, max_size=6),
    st.booleans(),
)
def test_the_printed_options_give_the_same_preprocessing(preset, change, values, bgr):
    channels = PRESETS[preset].channels
    mean, std = (",".join(str(255 * v) for v in values[n::2][:channels]) for n in (0, 1))
    line = f"--preprocess {preset} {change} --mean {mean} --std {std} --pixel-max 255"
    first = parsed(line + " --bgr" * (bgr and channels == 3))
    again = parsed(as_options(recipe := first.resolve(None, ""), first.bgr))
    assert (again.resolve(None, ""), again.bgr) == (recipe, first.bgr)


class WithLogits(nn.Sequential):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x), hidden=x)


def as_program(network):
    example, batch = torch.zeros(2, 3, 16, 16), {0: torch.export.Dim("batch")}
    return torch.export.export(network, (example,), dynamic_shapes=(batch,)).module()


@pytest.mark.parametrize("wrap", [lambda network: WithLogits(*network), as_program])
def test_modules_of_other_shapes(wrap, tmp_path):
    export_module(wrap(shade_network()), tmp_path, name="shades", preprocess=SHADE_RECIPE)
    assert logits_of(tmp_path)(np.full((1, 16, 16, 3), 30, np.uint8)).argmax() == 7


def test_advice_fits_its_cause(tmp_path):
    pooled = nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.Flatten(), nn.Linear(27, 3))
    scripted = torch.jit.trace(shade_network(), torch.zeros(1, 3, 16, 16))
    for network, advice in ((pooled, "Replace the layer"), (scripted, "Convert it to ONNX")):
        with pytest.raises(ModelError, match=advice):
            export_module(network, tmp_path / "out", name="any", preprocess=SHADE_RECIPE)


def test_a_torchvision_architecture_takes_its_classes_from_the_weights(tmp_path):
    import torchvision

    theirs, image = torchvision.models.squeezenet1_1(num_classes=5).eval(), torch.rand(1, 3, 64, 64)
    torch.save({"model": theirs.state_dict()}, file := tmp_path / "weights.pt")
    classifier = loaded("torchvision:squeezenet1_1", "--preprocess imagenet", weights=file)
    assert len(classifier.labels) == 5
    np.testing.assert_allclose(classifier.network.run(image.numpy()), theirs(image).detach(), 1e-5)
    with pytest.raises(ModelError, match="no classifier 'fcn_resnet50'"):
        loaded("torchvision:fcn_resnet50", "--preprocess imagenet", weights=file)
