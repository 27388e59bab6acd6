import dataclasses
import functools
import http.server
import threading

import msgspec
import pytest
import timm
import torch
import torchvision
from convserve_models.export.source import zoo_classifier

from convserve_models.bundle import sha256_of
from convserve_models.checkpoint import read_checkpoint, write_checkpoint
from convserve_models.errors import ModelError
from convserve_models.export.int8 import Int8Recipe
from convserve_models.zoo import ZOO, HubFile
from convserve_models.zoo.lenet import LeNet5
from convserve_models.zoo.weights import build_network, fetch_published, load_network
from convserve_proto.datasets import DatasetError

PARAMETERS = {
    "lenet5": 61_706,
    "alexnet": 61_100_840,
    "vgg16": 138_357_544,
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
}
ON_THE_HUB = [model for model in ZOO.values() if isinstance(model.weights, HubFile)]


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


@pytest.mark.parametrize("name", ["alexnet", "vgg16", "resnet18", "resnet50"])
def test_logits_match_torchvision(name):
    torch.manual_seed(0)
    reference = torchvision.models.get_model(name)
    for layer in reference.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # At their defaults, all of them are alike.
            for values in (layer.weight.data, layer.bias.data, layer.running_mean):
                values.uniform_(0, 0.5)
    assert_same_logits(load_network(ZOO[name], reference.state_dict())[0], reference)


def test_timm_vgg_with_its_dense_layers_stored_as_convolutions():
    reference = timm.create_model("vgg16")
    assert_same_logits(load_network(ZOO["vgg16"], reference.state_dict())[0], reference)


@pytest.mark.parametrize("model", ON_THE_HUB, ids=lambda model: model.name)
def test_preprocessing_licence_and_int8_recipe_belong_to_the_weights(model):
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
    classifier = zoo_classifier("alexnet")
    assert_same_logits(classifier.network, reference)
    assert classifier.labels[281] == "tabby"

    cached.write_bytes(b"damaged")
    with pytest.raises(ModelError, match="checksum"):
        zoo_classifier("alexnet")


def test_a_failed_download_never_leads_to_random_weights(web_folder, monkeypatch):
    missing = dataclasses.replace(ZOO["alexnet"], weights=f"{web_folder[1]}/gone.pth")
    monkeypatch.setitem(ZOO, "alexnet", missing)
    with pytest.raises(ModelError, match=r"could not be downloaded.*--weights"):
        zoo_classifier("alexnet")


def test_own_weights_inherit_neither_preprocessing_nor_labels(tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), file := tmp_path / "own.pt")
    with pytest.raises(ModelError, match="--preprocess imagenet"):
        zoo_classifier("resnet18", file)
    with pytest.raises(ModelError, match="can't take"):
        zoo_classifier("resnet18", file, preset="digit")
    classifier = zoo_classifier("resnet18", file, preset="imagenet-235")
    assert classifier.labels[281] == "281"
    assert classifier.int8_recipe_file is None


def test_weights_of_another_network_are_refused():
    with pytest.raises(ModelError, match=r"not weights for resnet50.*missing: layer1\.0\.conv3"):
        load_network(ZOO["resnet50"], torchvision.models.resnet18().state_dict())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_checkpoint_keeps_its_preset(tmp_path, suffix):
    state, file = LeNet5(classes=3).state_dict(), tmp_path / f"weights{suffix}"
    write_checkpoint(file, state, "digit")
    classifier = zoo_classifier("lenet5", file)
    assert (classifier.preprocessing.fit, classifier.labels) == ("digit", ["0", "1", "2"])
    torch.testing.assert_close(classifier.network.state_dict(), state)


def test_pickled_code_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"weight": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(ModelError, match="pickled code"):
        read_checkpoint(tmp_path / "trap.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "text", [b"a\nb c\nd", b"\xef\xbb\xbfa\r\nb c\r\nd\r\n\r\n", b" a \rb c\t\rd\r"]
)
def test_label_files_as_people_save_them(tmp_path, text):
    write_checkpoint(tmp_path / "w.pt", LeNet5(classes=3).state_dict(), "digit")
    (tmp_path / "labels").write_bytes(text)
    assert zoo_classifier("lenet5", tmp_path / "w.pt", tmp_path / "labels").labels == [
        "a",
        "b c",
        "d",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [(b"a\nb", "2 labels.*10 classes"), (b"a\n\nb", "Line 2"), ("a\nb".encode("utf-16"), "UTF-8")],
)
def test_unusable_label_files(tmp_path, text, message):
    (tmp_path / "labels").write_bytes(text)
    with pytest.raises((DatasetError, ModelError), match=message):
        zoo_classifier("lenet5", labels=tmp_path / "labels")
