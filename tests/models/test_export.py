"""Writing and opening bundles."""

import dataclasses
import json
import math
import shutil

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from convserve import load
from convserve_models.bundle import Bundle, read_manifest, sha256_of
from convserve_models.bundle.manifest import DraftChoice, Provenance
from convserve_models.errors import ModelError
from convserve_models.export import export_bundle
from convserve_models.export.classifier import Classifier, SourceOptions
from convserve_models.export.destination import staged
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.export.sources.zoo import zoo_classifier
from convserve_models.progress import Progress
from convserve_models.zoo import ZOO, ZOO_DRAFT
from convserve_models.zoo.cache import cache_folder, cached_bundle
from networks import export_network, shade_network
from shades import SHADE_RECIPE, SHADES, export_shades
from support import ROOT, Recorded, encode, logits_of


@pytest.fixture
def bundle(lenet_bundle, tmp_path):
    return shutil.copytree(lenet_bundle, tmp_path / "moved")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_moved_bundle_contains_a_plain_classifier_for_any_tool(bundle):
    onnx.checker.check_model(bundle / "model.onnx", full_check=True)
    session, images = onnxruntime.InferenceSession(bundle / "model.onnx"), torch.randn(7, 1, 32, 32)
    (logits,) = session.run(["logits"], {"input": images.numpy()})
    expected = zoo_classifier("lenet5", SourceOptions(), Progress()).network.run(images.numpy())
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_bundle_names_no_local_path(bundle):
    for file in bundle.iterdir():
        assert b"site-packages" not in file.read_bytes()
        assert str(ROOT).encode() not in file.read_bytes()


class DependsOnItsBatch(torch.nn.Module):
    def forward(self, logits):
        return logits - logits.mean(dim=0)


def test_a_wrong_export_fails_and_leaves_nothing(tmp_path):
    with pytest.raises(ModelError, match=r"batch size 3 .* from PyTorch's"):
        export_network(shade_network().append(DependsOnItsBatch()), tmp_path / "new/bundle")
    assert list(tmp_path.iterdir()) == []


def test_a_network_in_training_mode_is_exported_in_evaluation_mode(tmp_path):
    network = shade_network().append(torch.nn.BatchNorm1d(64)).append(torch.nn.Dropout()).train()
    export_network(network, tmp_path)
    logits = logits_of(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
    np.testing.assert_allclose(logits(pixels), [logits(one[None])[0] for one in pixels], atol=1e-2)


def test_nothing_is_overwritten_unasked(bundle, tmp_path):
    with pytest.raises(ModelError, match="--force"):
        export_network(shade_network(), bundle)
    with pytest.raises(ModelError, match="not an empty folder"):
        export_network(shade_network(), tmp_path, replace=True)
    with pytest.raises(KeyboardInterrupt), staged(bundle, replace=True):
        raise KeyboardInterrupt
    assert Bundle.open(bundle).manifest.name == "lenet5"

    (bundle / "notes.txt").write_text("mine")
    export_network(shade_network(), bundle, replace=True)
    assert Bundle.open(bundle).manifest.name == "shades"
    assert (bundle / "notes.txt").read_text() == "mine"


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for n in range(120):
        pixels = np.zeros((16, 16, 3), np.uint8)
        pixels[..., 0], pixels[..., 1] = 2 * n, 255
        (folder / f"{n}.png").write_bytes(encode(pixels))
    return folder


def test_an_int8_variant_that_is_too_slow_is_not_written(images, tmp_path):
    options = {"min_agreement": 0, "min_speedup": math.inf, "progress": (progress := Recorded())}
    assert export_network(shade_network(), tmp_path / "out", calibrate=images, **options)
    assert "--min-speedup 0" in progress.text
    assert not list((tmp_path / "out").glob("*int8*"))


@pytest.mark.parametrize("option", ["min_agreement", "min_top1"])
@pytest.mark.parametrize("share", [95, math.nan])
def test_a_share_must_be_from_0_to_1(images, tmp_path, option, share):
    with pytest.raises(ModelError, match="must be a share from 0 to 1"):
        export_network(shade_network(), tmp_path / "out", calibrate=images, **{option: share})


def test_a_stored_threshold_is_used_only_with_the_zoos_own_draft(images, tmp_path, monkeypatch):
    def shades(architecture):
        source = Provenance(architecture=architecture, weights="", weights_sha256="", licence="")
        labels = [f"shade {n}" for n in range(SHADES)]
        return Classifier(TorchNetwork(shade_network()), SHADE_RECIPE, labels, source)

    recipe = export_network(shade_network(), tmp_path / "first", calibrate=images, min_agreement=0)
    choice = DraftChoice(threshold=1, passed_on=0, gate=recipe.gate)
    (recipe_file := tmp_path / "int8.json").write_bytes(msgspec.json.encode(recipe))
    (draft_file := tmp_path / "draft.json").write_bytes(msgspec.json.encode(choice))
    main = dataclasses.replace(shades("main"), int8_recipe_file=recipe_file, draft_file=draft_file)
    monkeypatch.setattr(
        "convserve_models.export.sources.zoo.zoo_classifier", lambda *_: shades("from the zoo")
    )
    monkeypatch.chdir(tmp_path)
    export_shades(tmp_path / ZOO_DRAFT)  # The user's own bundle, which has the draft's name.

    with pytest.raises(ModelError, match="--draft needs --calibrate"):
        export_bundle(main, tmp_path / "out", Progress(), name="main", draft=ZOO_DRAFT)
    export_bundle(main, tmp_path / "out", Progress(), name="main")
    assert read_manifest(tmp_path / "out").draft.source.architecture == "from the zoo"

    export_bundle(
        main, tmp_path / "slow", progress := Recorded(), name="main", min_speedup=math.inf
    )
    assert "No draft: its stored threshold" in progress.text


def test_an_int8_variant_that_fails_is_not_written(images, tmp_path):
    """Its classes lie closer together than the steps of a uint8 activation."""
    network = shade_network()
    network[0].weight.data[1, 1] = 5000

    progress = Recorded()
    assert not export_network(network, tmp_path / "out", calibrate=images, progress=progress)
    assert progress.text.count("fails: it agrees with FP32 on less than the required 95.0%") == 3
    assert "int8" not in Bundle.open(tmp_path / "out").manifest.variants
    assert not list((tmp_path / "out").glob("*int8*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: (b / "model.weights").unlink(), "model.weights is missing"),
        (lambda b: (b / "model.weights").write_bytes(b"half"), "checksum"),
        (lambda b: (b / "manifest.json").write_text("{"), "not valid"),
        (lambda b: edit_manifest(b, lambda m: m.update(format_version=3)), "Upgrade convserve"),
        (lambda b: edit_manifest(b, lambda m: m["labels"].pop()), "9 labels for 10"),
        (lambda b: edit_manifest(b, lambda m: m["sha256"].clear()), "no checksum"),
        (lambda b: edit_manifest(b, lambda m: m.update(known_pixels="../x")), "not valid"),
    ],
)
def test_damage_is_named(bundle, damage, message):
    damage(bundle)
    with pytest.raises(ModelError, match=message):
        logits_of(bundle)


@pytest.fixture
def cache_entry(lenet_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSERVE_CACHE", str(tmp_path))
    return shutil.copytree(lenet_bundle, cache_folder(ZOO["lenet5"]))


def test_a_cached_bundle_is_checksummed_once_on_its_way_to_being_opened(cache_entry, monkeypatch):
    read = []
    monkeypatch.setattr(
        "convserve_models.bundle.sha256_of", lambda path: read.append(path.name) or sha256_of(path)
    )
    load("lenet5", device="cpu").close()
    assert read.count("model.weights") == 1


def test_a_damaged_cache_entry_is_never_opened_and_is_replaced(cache_entry):
    assert cached_bundle(ZOO["lenet5"], Progress()).folder == cache_entry
    weights = cache_entry / "model.weights"
    weights.write_bytes(bytes(weights.stat().st_size + 1))
    with pytest.raises(ModelError, match="checksum"):
        Bundle.open(cache_entry)
    Bundle.open(cached_bundle(ZOO["lenet5"], progress := Recorded()).folder)
    assert "is damaged" in progress.text


def test_known_answers_catch_what_checksums_cannot(bundle):
    np.save(file := bundle / "known.fp32.npy", np.load(file) + 0.1)
    edit_manifest(bundle, lambda m: m["sha256"].update({file.name: sha256_of(file)}))
    with pytest.raises(ModelError, match="wrong answers on this cpu"):
        logits_of(bundle)


def test_overwriting_a_bundle_does_not_reach_a_loaded_session(bundle):
    logits = logits_of(bundle)
    pixels = np.load(bundle / "known.pixels.npy")
    before = logits(pixels)
    with (bundle / "model.weights").open("r+b") as file:
        file.write(bytes((bundle / "model.weights").stat().st_size))
    assert np.array_equal(logits(pixels), before)


def test_fp16_shares_the_weights_and_is_left_out_where_it_would_overflow(bundle, tmp_path):
    variants = Bundle.open(bundle).manifest.variants
    assert variants["fp16"].weights == variants["fp32"].weights
    onnx.checker.check_model(bundle / variants["fp16"].plain_graph, full_check=True)

    network, progress = shade_network(), Recorded()
    network[0].weight.data[1] = 30_000
    export_network(network, tmp_path / "large", progress=progress)
    assert "No fp16 variant: activations reach" in progress.text
    assert list(Bundle.open(tmp_path / "large").manifest.variants) == ["fp32"]


def test_a_network_with_no_weights_to_store(tmp_path):
    means = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    export_network(means, tmp_path, classes=3)
    green = np.full((1, 16, 16, 3), (0, 255, 0), np.uint8)
    assert logits_of(tmp_path)(green)[0] == pytest.approx([0, 1, 0])
