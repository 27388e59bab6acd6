"""The images that a test sends."""

import random
from pathlib import Path
from typing import NamedTuple

from convserve.errors import ConvserveError
from convserve.images import read_file
from convserve_proto.datasets import labelled_images

_BUILT_IN = Path(__file__).with_name("cat.jpg")  # By Stefan van der Walt; CC0.

# Images are held in memory, so that the disk is not what is measured.
_MAX_IMAGES, _MAX_BYTES = 10_000, 256 * 2**20


class Sample(NamedTuple):
    name: str
    data: bytes
    label: str | None


def load_samples(folder: Path | None, pixels: int | None = None) -> list[Sample]:
    """In a seeded random order, so that a short run, or part of a large folder, is a fair mix."""
    files = labelled_images(folder) if folder else [(_BUILT_IN, None)]
    random.Random(0).shuffle(files)
    samples, size = [], 0
    for path, label in files[:_MAX_IMAGES]:
        data = _square_pixels(path, pixels) if pixels else read_file(path)
        samples.append(Sample(str(path) if folder else path.name, data, label))
        if (size := size + len(data)) > _MAX_BYTES:
            break
    return samples


def _square_pixels(path: Path, side: int) -> bytes:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ConvserveError("Sending raw pixels needs Pillow: pip install pillow") from None
    with Image.open(path) as image:
        return ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (side, side)).tobytes()
