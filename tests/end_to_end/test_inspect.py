"""`convserve inspect` on bundles, and worked examples through export and onnxruntime."""

import json
import shutil
import subprocess
import sys
from copy import deepcopy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace
from torch import nn
from torchvision.models.resnet import Bottleneck
from torchvision.ops import SqueezeExcitation

from convserve.cli import main
from convserve_models.cost.layers import LAYERS_FILE
from convserve_models.cost.network import count_network
from convserve_models.inspect import inspect_model
from networks import export_network
from shades import SHADE_RECIPE
from support import ROOT, assert_refused

FORMAT_1 = ROOT / "tests/bundles/format-1"


def inspect(*arguments, env=None, **options):
    runner = CliRunner(env={"COLUMNS": "80"} | (env or {}), **options)
    return runner.invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)


def inspect_without(modules, *arguments):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    command = [sys.executable, "-c", f"{hide}; from convserve.cli import main; main()", "inspect"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def network():
    """It has what exporters fold and fuse, and several layers that do equal work."""
    torch.manual_seed(0)
    projection = nn.Sequential(nn.Conv2d(8, 32, 1, bias=False), nn.BatchNorm2d(32))
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6()),
        Bottleneck(8, 8, downsample=projection),
        *(nn.Conv2d(32, 32, 3, 2, groups=32), nn.SiLU(), SqueezeExcitation(32, 8)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5)),
    )


@pytest.fixture(scope="module")
def bundle(network, tmp_path_factory):
    export_network(network, folder := tmp_path_factory.mktemp("inspect") / "bundle", classes=5)
    return folder


def test_a_bundle_is_counted_as_defined_with_neither_torch_nor_onnx(bundle, network):
    report = json.loads(inspect_without(["torch", "onnx"], bundle, "--json").stdout)
    assert report["parameters"] == sum(p.numel() for p in network.parameters())
    assert report["multiply_adds"] == sum(layer["multiply_adds"] for layer in report["layers"])
    assert (report["counted_from"], report["notes"]) == ("definition", [])
    first = report["layers"][0]
    assert (first["name"], first["output_shape"], first["parameters"]) == ("0", [8, 8, 8], 216)


def test_its_graph_alone_needs_no_torch_and_says_what_was_folded(bundle):
    report = json.loads(
        inspect_without(["torch"], bundle / "model.onnx", "--json", "--time").stdout
    )
    defined = inspect_model(str(bundle))
    assert report["multiply_adds"] == defined.multiply_adds
    assert report["parameters"] < defined.parameters
    assert "folded" in report["notes"][0]


def test_a_missing_package_is_named():
    assert_refused(inspect_without(["torch"], "lenet5"), "torch", "[export]")
    assert_refused(inspect_without(["onnx"], FORMAT_1), "needs onnx", "[onnx]")


@pytest.mark.parametrize("size", [(37, 50), (4000, 3000)])
def test_a_bundle_at_another_size_is_still_as_defined(bundle, network, size):
    meta = deepcopy(network).to("meta")
    assert inspect_model(str(bundle), size).layers == count_network(meta, (*size, 3)).layers


@pytest.mark.parametrize("size", [None, (32, 48)])
def test_every_layer_that_computes_is_timed_and_the_parts_add_up(bundle, size):
    report = inspect_model(str(bundle), size, timed=True)
    (timing,) = report.timings.values()
    assert {layer.name for layer in report.layers if layer.multiply_adds} <= timing.layers_ms.keys()
    assert not {layer.name for layer in report.layers if layer.kind == "norm"} & {*timing.layers_ms}
    assert not [operator for operator in timing.other_ms if "Conv" in operator]
    parts = [*timing.layers_ms.values(), *timing.other_ms.values(), timing.overhead_ms]
    assert timing.total_ms == pytest.approx(sum(parts))


def test_a_zoo_name_is_timed_under_its_own_layer_names():
    report = inspect_model("lenet5", timed=True)
    assert {"features.0", "features.3", "classifier.2"} <= report.timings["fp32"].layers_ms.keys()


def test_a_format_1_bundle_shows_its_variants_gate_and_preprocessing():
    gate = json.loads((FORMAT_1 / "manifest.json").read_text())["variants"]["int8"]["gate"]
    text = " ".join(inspect(FORMAT_1, "--time").stdout.split())
    for part in ("Variant fp16", "Preprocessing: ", "fp32 ms", "int8 ms", "can't be recovered"):
        assert part in text
    assert f"of {gate['images']} held-out images" in text


@pytest.mark.parametrize(("charset", "block"), [("utf-8", "█"), ("ascii", "#")])
def test_the_bars_show_parameters_and_compute_in_different_places(charset, block):
    text = inspect("vgg16", charset=charset).stdout
    lines = {line.split()[0]: line for line in reversed(text.splitlines()) if line}
    middle = lines["Layer"].index("Mul-adds")
    assert lines["classifier.0"].rindex(block * 5) < middle < lines["features.2"].index(block * 5)
    assert max(map(len, lines.values())) <= 80
    assert lines["Total"].split() == ["Total", "138,357,544", "15.47", "G"]
    assert "classifier.0 alone has 74.3% of the parameters and 0.7%" in text
    assert "\x1b" not in text


def test_names_stay_text_and_are_shortened_only_on_a_terminal(tmp_path):
    model = onnx.load(FORMAT_1 / "model.onnx")
    pool = next(node for node in model.graph.node if "Pool" in node.op_type)
    pool.name = "long/" * 20 + '"[/b]\x1b[2J'
    onnx.save(model, path := tmp_path / "[red].onnx")
    piped = inspect(path, "--time").stdout
    assert piped.startswith("[red].onnx")
    assert "long/" * 20 + r'"[/b]\x1b[2J' in piped
    shown = inspect(path, env={"FORCE_COLOR": "1", "TERM": "dumb"}).stdout
    assert r'"[/b]\x1b[2J' in shown
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet19"], "not a zoo model (lenet5"),
        ([ROOT / "docs"], "a bundle's folder or an .onnx file"),
        (["lenet5", "--size", "0x5"], "such as 224 or 192x256"),
        (["lenet5", "--size", "64", "--json"], "classifier.0 takes 120 values"),
    ],
)
def test_refusals(arguments, message):
    result = inspect(*arguments)
    assert result.exit_code != 0
    assert not result.stdout
    assert message in result.stderr


def test_changed_counts_are_damage(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / LAYERS_FILE).write_text("{}")
    assert f"{LAYERS_FILE} does not match its checksum" in inspect(copy).stderr


def exported_answer(layer, image, values, folder):
    side = len(image)
    recipe = replace(SHADE_RECIPE, height=side, width=side, channels=1, mean=(0.0,), std=(1.0,))
    head = nn.Linear(values, 32, bias=False)  # An identity head, to make it a classifier.
    nn.init.eye_(head.weight)
    export_network(nn.Sequential(layer, nn.Flatten(), head), folder, classes=32, recipe=recipe)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {"input": np.array([[image]], np.float32)})[0][0, :values].tolist()


def test_a_worked_convolution(tmp_path):
    layer = nn.Conv2d(1, 1, 3, bias=False)
    layer.weight.data[0, 0] = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 0, 1]])
    assert exported_answer(layer, [[1, 1, 1], [0, 1, 1], [0, 0, 1]], 1, tmp_path / "out") == [4]


def test_a_worked_max_pool(tmp_path):
    image = [[4, 9, 2, 5], [5, 6, 2, 4], [2, 4, 5, 4], [5, 6, 8, 4]]
    assert exported_answer(nn.MaxPool2d(2), image, 4, tmp_path / "out") == [9, 5, 6, 8]
