"""The bundles and images that the comparison needs, made once in its work folder."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from convserve_models.bundle import is_bundle
from convserve_models.train.mnist import read_mnist
from convserve_models.zoo import ZOO
from convserve_proto.datasets import find_images
from convserve_server.zoo_cache import cache_folder


def bundle(model: str, data: Path, work: Path) -> Path:
    """What `convserve serve MODEL` serves, but for AlexNet, which is timed on random weights."""
    folder = work / model if model == "alexnet" else cache_folder(ZOO[model])
    if not is_bundle(folder):
        options = _random_alexnet(data, work) if model == "alexnet" else []
        subprocess.run(
            [sys.executable, "-m", "convserve", "export", model, "--out", folder, *options],
            check=True,
        )
    return folder


def _random_alexnet(data: Path, work: Path) -> list[str | Path]:
    import torch

    from convserve_models.zoo.alexnet import AlexNet

    torch.manual_seed(0)
    torch.save(AlexNet().state_dict(), weights := work / "random-alexnet.pt")
    (unlabelled := work / "unlabelled").mkdir(exist_ok=True)
    for photo in find_images(data / "photos")[:130]:
        (unlabelled / photo.name).write_bytes(photo.read_bytes())
    return [
        "--weights",
        weights,
        "--preprocess=imagenet",
        "--calibrate",
        unlabelled,
        "--min-agreement=0",
    ]


def images(kind: str, data: Path, work: Path) -> Path:
    if kind == "photos":
        return data / "photos"
    if not (folder := work / kind).exists():
        (partial := work / f"{kind}.partial").mkdir(exist_ok=True)
        {"large": _large_photos, "digits": _digits}[kind](data, partial)
        partial.rename(folder)
    return folder


def _large_photos(data: Path, folder: Path) -> None:
    """Enlarged to 12 megapixels, with a sensor's grain, so that files are a phone's in size."""
    grain = np.random.default_rng(0).normal(0, 3, (3000, 4000, 1)).astype(np.float32)
    for photo in find_images(data / "photos")[::20]:
        large = np.asarray(Image.open(photo).convert("RGB").resize((4000, 3000)))
        grainy = Image.fromarray((large + grain).clip(0, 255).astype(np.uint8))
        grainy.save(folder / f"{photo.stem}.jpg", quality=90)


def _digits(data: Path, folder: Path) -> None:
    digits, labels = read_mnist(data / "mnist", "t10k")
    for n, digit in enumerate(digits[:2000]):
        Image.fromarray(digit).save(folder / f"{n:04}.png")
    (folder / "labels.txt").write_text("\n".join(map(str, labels[:2000])))
