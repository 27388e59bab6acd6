"""The zoo's answers through gRPC, against timm and the labels: `make accuracy DATA=DIR`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

import servers
from convserve import Client, ImageLike, Result
from convserve_models.train.mnist import read_mnist
from convserve_models.weights.published import fetch_published
from convserve_models.zoo import ZOO
from convserve_proto.files.labelled import read_image_set
from convserve_proto.statistics import share_interval

MODELS = ("resnet18", "resnet50", "vgg16", "mobilenet_v2", "efficientnet_b0")


def served(model: str, precision: str, images: Iterable[ImageLike]) -> list[Result]:
    with servers.convserve(model, precision) as server, Client(server.target) as client:
        return list(client.classify_many(images))


def best(results: Iterable[Result]) -> np.ndarray:
    return np.array([result.predictions[0].index for result in results])


@torch.inference_mode()
def by_timm(model: str, photos: Iterable[Path]) -> np.ndarray:
    """Each photo's probabilities."""
    name = ZOO[model].weights.repository.removeprefix("timm/")
    network = timm.create_model(name, checkpoint_path=fetch_published(ZOO[model])).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    images = (ImageOps.exif_transpose(Image.open(photo)).convert("RGB") for photo in photos)
    return np.array([network(transform(image)[None])[0].softmax(0).numpy() for image in images])


def probability_gaps(results: Iterable[Result], expected: np.ndarray) -> list[float]:
    """For each photo, the largest difference among the classes that were returned."""
    return [
        max(abs(each.probability - row[each.index]) for each in result.predictions)
        for result, row in zip(results, expected, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with unseen/ and mnist/")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    data = arguments.data
    images = read_image_set(data / "unseen")
    photos, labels = images.paths, np.array(images.classes(None))

    print("| Model | Precision | Correct | Same top-1 | 95% interval | Passed on by the draft |")
    print("|---|---|---:|---:|---:|---:|")
    gaps = {}
    for model in arguments.models:
        reference = (probabilities := by_timm(model, photos)).argmax(axis=1)
        for precision in ("fp32", "fast", "fastest")[: 3 if ZOO[model].draft_file.exists() else 2]:
            results = served(model, precision, photos)
            assert {r.precision for r in results} == {"fp32" if precision == "fp32" else "int8"}
            same = int((best(results) == reference).sum())
            low, high = share_interval(same, len(photos))
            passed_on = np.mean([not result.draft for result in results])
            cells = [model, precision, (best(results) == labels).sum(), f"{same / len(photos):.1%}"]
            cells += f"{low:.1%} to {high:.1%}", f"{passed_on:.0%}" * (precision == "fastest")
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if precision == "fp32":
                reference, gaps[model] = best(results), probability_gaps(results, probabilities)

    print("\n| Model | Median | 99th percentile | Largest |\n|---|---:|---:|---:|")
    for model, each in gaps.items():
        cells = (f"{gap:.4f}" for gap in np.percentile(each, [50, 99, 100]))
        print("|", " | ".join([model, *cells]), "|")

    digits, labels = read_mnist(data / "mnist", "t10k")
    for title, images in (("as they are", digits), ("dark on light", 255 - digits)):
        accuracy = (best(served("lenet5", "fp32", images)) == labels).mean()
        print(f"\nlenet5 on {len(labels):,} test digits, {title}: {accuracy:.2%}")


if __name__ == "__main__":
    main()
