"""Real weights through a real server. benchmarks/accuracy.py does this for the larger networks."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps

import convserve
from convserve import Client
from convserve_proto.files.images import find_images
from support import CAT, serving, top1


@pytest.fixture(scope="module")
def clients(resnet18_weights):
    with (
        serving("resnet18") as exact,
        serving("resnet18", "--precision", "fast") as fast,
        Client(exact.target) as exact_client,
        Client(fast.target) as fast_client,
    ):
        yield exact_client, fast_client


@pytest.fixture(scope="module")
def timm_probabilities(resnet18_weights):
    network = timm.create_model("resnet18.a1_in1k", checkpoint_path=resnet18_weights).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))

    @torch.inference_mode()
    def probabilities(path):
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        return network(transform(image)[None])[0].softmax(0).numpy()

    return probabilities


def test_the_cat_in_both_precisions(clients, timm_probabilities):
    expected = timm_probabilities(CAT)
    for client, precision, tolerance in zip(clients, ("fp32", "int8"), (0.01, 0.1), strict=True):
        result = client.classify(CAT)
        assert result.precision == precision
        assert result.predictions[0].index == expected.argmax()
        for prediction in result.predictions:
            assert prediction.probability == pytest.approx(
                expected[prediction.index], abs=tolerance
            )


def test_fp32_agrees_with_timm_and_int8_keeps_its_top1(clients, timm_probabilities, data):
    photos, labels = find_images(data / "photos"), np.loadtxt(data / "photos/labels.txt")
    exact, fast = (np.array(top1(client.classify_many(photos))) for client in clients)
    assert (exact == [timm_probabilities(photo).argmax() for photo in photos]).mean() >= 0.99
    assert (fast == labels).sum() >= 0.985 * (exact == labels).sum()
    assert (fast == exact).mean() >= 0.95


def test_resnet50_keeps_its_answers_on_validation_photos(resnet18_weights, data):
    """Its stored ranges and its draft's threshold come from other photos."""
    photos, labels = find_images(data / "unseen"), np.loadtxt(data / "unseen/labels.txt")
    results = {}
    for precision in ("fp32", "fast", "fastest"):
        with convserve.load("resnet50", precision=precision, device="cpu") as model:
            results[precision] = list(model.classify_many(photos))
    exact = np.array(top1(results["fp32"]))
    for precision, agreement in (("fast", 0.97), ("fastest", 0.95)):
        assert (exact == top1(results[precision])).mean() >= agreement
        assert (labels == top1(results[precision])).sum() >= 0.99 * (labels == exact).sum()
    assert np.mean([result.draft for result in results["fastest"]]) > 0.65
