"""The bundles and images that the comparison needs, made once in its work folder."""

from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

from convserve_models.bundle import is_bundle
from convserve_models.progress import PrintedProgress
from convserve_models.train.mnist import read_mnist
from convserve_models.zoo import ZOO
from convserve_models.zoo.cache import cached_bundle
from convserve_proto.files.images import find_images

FORMATS = ("jpeg", "png", "webp", "avif", "heic")


def bundle(model: str) -> Path:
    """What `convserve serve MODEL` serves."""
    return cached_bundle(ZOO[model], PrintedProgress()).folder


def random_bundle(model: str, work: Path) -> Path:
    """For timing alone."""
    if not is_bundle(folder := work / f"random-{model}"):
        import torch

        from convserve_models.export import export_module
        from convserve_models.zoo.networks import build_network

        torch.manual_seed(0)
        export_module(build_network(ZOO[model], 1000), folder, name=model, preprocess="imagenet")
    return folder


def images(kind: str, data: Path, work: Path) -> Path:
    if kind in ("photos", "unseen"):
        return data / kind
    if not (folder := work / kind).exists():
        (partial := work / f"{kind}.partial").mkdir(exist_ok=True)
        if kind in FORMATS:
            _converted(data, partial, kind)
        else:
            {"large": _large_photos, "digits": _digits}[kind](data, partial)
        partial.rename(folder)
    return folder


def _large_photos(data: Path, folder: Path) -> None:
    """Enlarged to 12 megapixels, with a sensor's grain, so that files are a phone's in size."""
    grain = np.random.default_rng(0).normal(0, 3, (3000, 4000, 1)).astype(np.float32)
    for photo in find_images(data / "photos")[::20]:
        large = np.asarray(Image.open(photo).convert("RGB").resize((4000, 3000)))
        grainy = Image.fromarray((large + grain).clip(0, 255).astype(np.uint8))
        grainy.save(folder / f"{Path(photo).stem}.jpg", quality=90)


def _converted(data: Path, folder: Path, suffix: str) -> None:
    pillow_heif.register_heif_opener()
    for photo in find_images(data / "photos")[::10]:
        Image.open(photo).convert("RGB").save(folder / f"{Path(photo).stem}.{suffix}", quality=80)


def _digits(data: Path, folder: Path) -> None:
    digits, labels = read_mnist(data / "mnist", "t10k")
    for n, digit in enumerate(digits[:2000]):
        Image.fromarray(digit).save(folder / f"{n:04}.png")
    (folder / "labels.txt").write_text("\n".join(map(str, labels[:2000])))
