"""The images that a test sends."""

import random
from pathlib import Path
from typing import NamedTuple

from convserve.images import read_file
from convserve_proto.datasets import labelled_images

_BUILT_IN = Path(__file__).with_name("cat.jpg")  # By Stefan van der Walt; CC0.

# Images are held in memory, so that the disk is not what is measured.
_MAX_IMAGES, _MAX_BYTES = 10_000, 256 * 2**20


class Sample(NamedTuple):
    name: str
    data: bytes
    label: str | None


def load_samples(folder: Path | None) -> list[Sample]:
    """In a seeded random order, so that a short run, or part of a large folder, is a fair mix."""
    files = labelled_images(folder) if folder else [(_BUILT_IN, None)]
    random.Random(0).shuffle(files)
    samples, size = [], 0
    for path, label in files[:_MAX_IMAGES]:
        samples.append(Sample(str(path) if folder else path.name, read_file(path), label))
        if (size := size + len(samples[-1].data)) > _MAX_BYTES:
            break
    return samples
