"""The walk-through of docs/own-model.md, and real weights from timm."""

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from convserve import Client
from convserve_models.bundle.presets import PRESETS
from convserve_proto.files.images import find_images
from support import CAT, convserve, serving, top1

COLORS = {"ember": (170, 90, 90), "moss": (90, 170, 90), "Sky": (90, 90, 170)}


def test_a_fine_tuned_resnet_answers_with_its_own_labels_as_pytorch_does(tmp_path):
    rng, tree = np.random.default_rng(0), tmp_path / "train"
    for name, color in COLORS.items():
        (tree / name).mkdir(parents=True)
        for n in range(40):
            blotches = rng.normal(color, 40, (5, 6, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(blotches).resize((60, 50)).save(tree / name / f"{n}.png")
    recipe = PRESETS["imagenet"]
    steps = [transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()]
    steps.append(transforms.Normalize(recipe.mean, recipe.std))
    dataset = torchvision.datasets.ImageFolder(tree, transforms.Compose(steps))
    images, labels = torch.utils.data.default_collate(list(dataset))

    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=len(COLORS))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.002, momentum=0.5)
    for batch in torch.randint(len(images), (25, 16)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
    state = torch.nn.DataParallel(network).state_dict()
    torch.save({"state_dict": state, "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    expected = network.eval()(images).softmax(1).detach()

    process = convserve(
        *("export", "resnet18", "--weights", tmp_path / "last.pt", "--out", tmp_path / "bundle"),
        *("--preprocess", "imagenet", "--size", "32", "--shorter-side", "40"),
        *("--labels", tree, "--calibrate", tree, "--min-speedup", "0"),
    )
    assert process.returncode == 0, process.stderr
    assert "correct, against" in process.stderr
    for choice, precision, tolerance in (("fp32", "fp32", 0.01), ("fast", "int8", 0.1)):
        with (
            serving(tmp_path / "bundle", "--precision", choice) as server,
            Client(server.target) as client,
        ):
            results = client.classify_many(path for path, _ in dataset.samples)
            for result, row in zip(results, expected, strict=True):
                assert result.precision == precision
                assert {p.label: p.probability for p in result.predictions} == pytest.approx(
                    dict(zip(dataset.classes, row.tolist(), strict=True)), abs=tolerance
                )


def needs_from_the_hub(name):
    try:
        huggingface_hub.hf_hub_download(f"timm/{name}", "model.safetensors")
    except OSError:
        pytest.skip(f"needs timm/{name} from Hugging Face")


def test_a_timm_model_outside_the_zoo_is_served_with_timms_answers(tmp_path):
    needs_from_the_hub(name := "mobilenetv3_small_100.lamb_in1k")
    process = convserve("export", f"timm:{name}", "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    with serving(tmp_path) as server, Client(server.target) as client:
        predictions = client.classify(CAT, model=name).predictions

    network = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    expected = network(transform(Image.open(CAT).convert("RGB"))[None])[0].softmax(0).tolist()
    assert "cat" in predictions[0].label
    for prediction in predictions:
        assert prediction.probability == pytest.approx(expected[prediction.index], abs=0.01)


def test_efficientnets_stored_recipe_keeps_its_top1(data):
    """It is the only stored recipe with float layers. FP32 gets 457 of these photos correct."""
    needs_from_the_hub("efficientnet_b0.ra_in1k")
    with serving("efficientnet_b0", "--precision=fast") as server, Client(server.target) as client:
        results = list(client.classify_many(find_images(data / "photos")))
    assert results[0].precision == "int8"
    assert (top1(results) == np.loadtxt(data / "photos/labels.txt")).sum() >= 0.985 * 457
