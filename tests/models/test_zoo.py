"""The zoo's networks and weights, against torchvision and timm."""

import dataclasses
import functools
import http.server
import threading

import msgspec
import pytest
import timm
import torch
import torchvision

from convserve_models.bundle import sha256_of
from convserve_models.errors import ModelError
from convserve_models.export.classifier import SourceOptions
from convserve_models.export.int8.variant import Int8Recipe
from convserve_models.export.preprocessing import PreprocessingOptions
from convserve_models.export.sources.zoo import zoo_classifier
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import Checkpoint, write_checkpoint
from convserve_models.weights.published import fetch_published, load_network
from convserve_models.zoo import ZOO, HubFile
from convserve_models.zoo.networks import build_network
from convserve_models.zoo.networks.lenet import LeNet5

PARAMETERS = {
    "lenet5": 61_706,
    "alexnet": 61_100_840,
    "vgg16": 138_357_544,
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "mobilenet_v2": 3_504_872,
    "efficientnet_b0": 5_288_548,
}
ON_THE_HUB = [model for model in ZOO.values() if isinstance(model.weights, HubFile)]


def classifier_of(name, weights=None, **preprocessing):
    options = SourceOptions(weights=weights, preprocessing=PreprocessingOptions(**preprocessing))
    return zoo_classifier(name, options, Progress())


def loaded(name, reference):
    return load_network(ZOO[name], Checkpoint({"": reference.state_dict()}), Progress())


def with_varied_norms(network):
    """With default values, all the BatchNorm layers are alike and a deep network's signal fades."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.uniform_(0.5, 1)
            layer.bias.data.uniform_(0, 0.5)
    with torch.no_grad():
        network.train()(torch.randn(2, 3, 224, 224))
    return network


def assert_same_logits(ours, reference):
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        expected = reference.eval()(images)
        torch.testing.assert_close(ours(images), expected, rtol=0, atol=1e-4 * expected.std())


@pytest.mark.parametrize("name", ZOO)
def test_parameter_count(name):
    with torch.device("meta"):
        network = build_network(ZOO[name], len(ZOO[name].labels))
    assert sum(p.numel() for p in network.parameters()) == PARAMETERS[name]


@pytest.mark.parametrize("name", [name for name in ZOO if name != "lenet5"])
def test_logits_match_torchvision(name):
    torch.manual_seed(0)
    reference = with_varied_norms(torchvision.models.get_model(name))
    assert_same_logits(loaded(name, reference), reference)


@pytest.mark.parametrize("name", ["vgg16", "mobilenet_v2", "efficientnet_b0"])
def test_weights_under_timms_names(name):
    torch.manual_seed(0)
    theirs = ZOO[name].weights.repository.removeprefix("timm/")
    reference = with_varied_norms(timm.create_model(theirs, num_classes=7))
    assert_same_logits(loaded(name, reference), reference)


@pytest.mark.parametrize("model", ON_THE_HUB, ids=lambda model: model.name)
def test_preprocessing_license_and_int8_recipe_belong_to_the_weights(model):
    config = timm.get_pretrained_cfg(model.weights.repository.removeprefix("timm/"))
    recipe = model.preprocessing
    assert (recipe.channels, recipe.height, recipe.width) == config.input_size
    assert recipe.shorter_side == int(224 / config.crop_pct)
    assert (recipe.interpolation, recipe.mean, recipe.std) == (
        config.interpolation,
        config.mean,
        config.std,
    )
    assert model.licence.lower().startswith(config.license)
    int8 = msgspec.json.decode(model.int8_recipe_file.read_bytes(), type=Int8Recipe)
    assert int8.weights_sha256 == model.sha256
    assert int8.gate.correct >= 0.985 * int8.gate.fp32_correct


def test_alexnet_has_torchvisions_address_preprocessing_and_labels():
    ours, theirs = ZOO["alexnet"], torchvision.models.AlexNet_Weights.IMAGENET1K_V1
    transform = theirs.transforms()
    assert ours.weights == theirs.url
    assert ours.sha256[:8] in theirs.url
    assert ours.labels == theirs.meta["categories"]
    assert [ours.preprocessing.shorter_side] == transform.resize_size
    assert ours.preprocessing.interpolation == transform.interpolation.value


@pytest.fixture
def web_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield tmp_path, f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_alexnet_is_downloaded_once_checked_and_loaded(web_folder, monkeypatch, zipped):
    folder, url = web_folder
    reference, file = torchvision.models.alexnet(), folder / "alexnet.pth"
    torch.save(reference.state_dict(), file, _use_new_zipfile_serialization=zipped)
    model = dataclasses.replace(ZOO["alexnet"], weights=f"{url}/alexnet.pth")
    with pytest.raises(ModelError, match="invalid hash"):
        fetch_published(model)

    monkeypatch.setitem(ZOO, "alexnet", dataclasses.replace(model, sha256=sha256_of(file)))
    cached = fetch_published(ZOO["alexnet"])
    file.unlink()
    classifier = classifier_of("alexnet")
    assert_same_logits(classifier.network.module, reference)
    assert classifier.labels[281] == "tabby"

    cached.write_bytes(b"damaged")
    with pytest.raises(ModelError, match="checksum"):
        classifier_of("alexnet")


def test_a_failed_download_never_leads_to_random_weights(web_folder, monkeypatch):
    missing = dataclasses.replace(ZOO["alexnet"], weights=f"{web_folder[1]}/gone.pth")
    monkeypatch.setitem(ZOO, "alexnet", missing)
    with pytest.raises(ModelError, match=r"could not be downloaded.*--weights"):
        classifier_of("alexnet")


def test_own_weights_inherit_neither_preprocessing_nor_labels(tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), file := tmp_path / "own.pt")
    with pytest.raises(ModelError, match=r"not known.*--preprocess"):
        classifier_of("resnet18", file)
    with pytest.raises(ModelError, match="can't take"):
        classifier_of("resnet18", file, preset="digit")
    classifier = classifier_of("resnet18", file, preset="imagenet-235")
    assert classifier.labels[281] == "281"
    assert classifier.int8_recipe_file is None


def test_weights_of_another_network_are_refused():
    with pytest.raises(ModelError, match=r"not weights for resnet50.*missing: layer1\.0\.conv3"):
        loaded("resnet50", torchvision.models.resnet18())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_checkpoint_keeps_its_preset(tmp_path, suffix):
    state, file = LeNet5(classes=3).state_dict(), tmp_path / f"weights{suffix}"
    write_checkpoint(file, state, "digit")
    classifier = classifier_of("lenet5", file)
    assert (classifier.preprocessing.fit, classifier.labels) == ("digit", ["0", "1", "2"])
    torch.testing.assert_close(classifier.network.module.state_dict(), state)
