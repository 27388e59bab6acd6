"""Embeddings through every interface, against PyTorch's input to the last dense layer."""

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from torch import nn

import convserve
from networks import export_network
from support import ROOT, Recorded, encode, serving
from support import convserve as command

PIXELS = np.random.default_rng(0).integers(0, 256, (130, 16, 16, 3), np.uint8)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4), nn.Softmax(1))


@pytest.fixture(scope="module")
def expected(network):
    return network[:6](torch.tensor(PIXELS / 255).float().permute(0, 3, 1, 2)).detach().numpy()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for n, pixels in enumerate(PIXELS):
        (folder / f"{n:03}.png").write_bytes(encode(pixels))
    return folder


@pytest.fixture(scope="module")
def bundle(network, images, tmp_path_factory):
    """Its draft network has different embeddings, and answers whenever it is allowed to."""
    folder = tmp_path_factory.mktemp("bundles")
    small = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
    export_network(small, folder / "small", classes=4)
    options = {"calibrate": images, "draft": str(folder / "small"), "min_agreement": 0}
    export_network(network, folder / "both", classes=4, progress=(said := Recorded()), **options)
    assert "cosine similarity of int8's embeddings to FP32's is 1.0000" in said.text
    return folder / "both"


def test_every_interface_matches_pytorch(bundle, expected, connect):
    wanted = pytest.approx(expected[3], abs=1e-5)
    with serving(bundle) as server, convserve.load(bundle) as model:
        for classifier in (model, connect(server.target)):
            assert classifier.classify(PIXELS[3]).embedding is None
            assert classifier.classify(PIXELS[3], embedding=True).embedding == wanted
            many = [r.embedding for r in classifier.classify_many(PIXELS, embedding=True)]
            np.testing.assert_allclose(many, expected, atol=1e-5)
        _, reply = server.http("/v1/models/shades/classify?embedding=true", encode(PIXELS[3]))
        assert reply["embedding"] == wanted
        image = triton.InferInput("image", [1], "BYTES")
        image.set_data_from_numpy(np.array([encode(PIXELS[3])], object))
        with triton.InferenceServerClient(server.target) as client:
            result = client.infer(
                "shades", [image], outputs=[triton.InferRequestedOutput("embedding")]
            )
        assert result.as_numpy("embedding")[0] == wanted


def test_embeddings_come_from_the_main_network(bundle, expected):
    with convserve.load(bundle, precision="fastest") as model:
        assert any(result.draft for result in model.classify_many(PIXELS))
        results = list(model.classify_many(PIXELS, embedding=True))
    assert not any(result.draft for result in results)
    np.testing.assert_allclose([result.embedding for result in results], expected, atol=0.02)


def test_classify_writes_a_folders_embeddings_to_a_file(bundle, images, expected, tmp_path):
    (broken := tmp_path / "broken.png").touch()
    arguments = "classify", images, broken, "--local", bundle, "--embeddings", tmp_path / "e.npz"
    assert command(*arguments).returncode == 1
    with np.load(tmp_path / "e.npz") as saved:
        assert saved["files"][-1] == str(broken)
        np.testing.assert_allclose(saved["embeddings"], [*expected, [np.nan] * 6], atol=1e-5)
    assert "Add --force" in command(*arguments).stderr


def test_a_bundle_without_embeddings_says_why():
    old = ROOT / "tests/bundles/format-1"
    with (
        serving(old) as server,
        convserve.Client(server.target) as client,
        convserve.load(old) as model,
    ):
        for classifier in (client, model):
            with pytest.raises(convserve.ConvserveError, match=r"no embeddings.*export it again"):
                classifier.classify(PIXELS[0], embedding=True)
