"""The zoo's answers through gRPC, against timm and the labels: `make accuracy DATA=DIR`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

import servers
from convserve import Client, ImageLike
from convserve_models.train.mnist import read_mnist
from convserve_models.weights.published import fetch_published
from convserve_models.zoo import ZOO
from convserve_proto.files.labelled import read_image_set

MODELS = ("resnet18", "resnet50", "vgg16", "mobilenet_v2", "efficientnet_b0")


def served(model: str, choice: str, precision: str, images: Iterable[ImageLike]) -> np.ndarray:
    with servers.convserve(model, choice) as server, Client(server.target) as client:
        results = list(client.classify_many(images))
    assert {result.precision for result in results} == {precision}
    return np.array([result.predictions[0].index for result in results])


@torch.inference_mode()
def by_timm(model: str, photos: Iterable[Path]) -> np.ndarray:
    name = ZOO[model].weights.repository.removeprefix("timm/")
    network = timm.create_model(name, checkpoint_path=fetch_published(ZOO[model])).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    images = (ImageOps.exif_transpose(Image.open(photo)).convert("RGB") for photo in photos)
    return np.array([int(network(transform(image)[None]).argmax()) for image in images])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with photos/ and mnist/")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    data = arguments.data
    images = read_image_set(data / "photos")
    photos, labels = images.paths, np.array(images.classes(None))

    print(
        "| Model | FP32 same as timm | FP32 right | int8 right | Top-1 kept | int8 same as FP32 |"
    )
    print("|---|---:|---:|---:|---:|---:|")
    for model in arguments.models:
        exact, fast = served(model, "fp32", "fp32", photos), served(model, "fast", "int8", photos)
        right, kept = (exact == labels).sum(), (fast == labels).sum()
        same = (exact == by_timm(model, photos)).mean()
        cells = [
            model,
            f"{same:.1%}",
            right,
            kept,
            f"{kept / right:.1%}",
            f"{(fast == exact).mean():.1%}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    digits, labels = read_mnist(data / "mnist", "t10k")
    for title, images in (("as they are", digits), ("dark on light", 255 - digits)):
        accuracy = (served("lenet5", "fp32", "fp32", images) == labels).mean()
        print(f"\nlenet5 on {len(labels):,} test digits, {title}: {accuracy:.2%}")


if __name__ == "__main__":
    main()
